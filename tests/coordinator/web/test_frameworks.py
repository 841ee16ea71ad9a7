"""The real DSPy client and LangChain's standard tests. `make test-frameworks` runs them."""

import pytest
from langchain_tests.integration_tests import RetrieversIntegrationTests

from latefleet.langchain import LatefleetRetriever

pytestmark = pytest.mark.allow_hosts(["127.0.0.1"])
QUERY = "river water & café"


@pytest.mark.parametrize("post", [False, True])
def test_dspy_s_client_works_unchanged(served, post, monkeypatch, tmp_path):
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    import dspy  # which opens its cache

    search = dspy.ColBERTv2(f"{served.url}/api/search", post_requests=post)
    hits = served.client.search(QUERY, 3).hits
    assert [(each.text, each.score) for each in search(QUERY, k=3)] == [
        (h.text, h.score) for h in hits
    ]
    with dspy.context(rm=search):
        assert dspy.Retrieve(k=3)(QUERY).passages == [hit.text for hit in hits]


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore:.*is not an async function")
class TestLangChain(RetrieversIntegrationTests):
    retriever_constructor = LatefleetRetriever
    retriever_query_example = QUERY

    @pytest.fixture(autouse=True)
    def connect(self, served):
        self._client = served.client

    @property
    def retriever_constructor_params(self):
        return {"client": self._client}
