"""The real DSPy, LangChain and LlamaIndex. `make test-frameworks` runs them."""

import asyncio

import pytest
from langchain_tests.integration_tests import RetrieversIntegrationTests
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine

from latefleet import llama_index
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


def test_llama_index_gets_passages_as_nodes_whether_it_awaits_or_not(served):
    text = served.client.get(["long"])[0].text
    served.client.upsert([{"id": "page", "text": text}])
    options = {"ids": ["page", "7", "p3"]}
    retriever = llama_index.LatefleetRetriever(served.client, 3, search_kwargs=options)
    nodes, hits = retriever.retrieve("upload"), served.client.search("upload", **options).hits
    assert [(each.node_id, each.score, each.metadata, each.text) for each in nodes] == [
        (hit.id, hit.score, hit.metadata, hit.passage.text) for hit in hits
    ]
    assert asyncio.run(retriever.aretrieve("upload")) == nodes
    [long] = [each.node for each in nodes if each.node.ref_doc_id == "page"]
    assert text != long.text == text[long.start_char_idx : long.end_char_idx]
    retriever.passages = False
    assert text in [each.text for each in retriever.retrieve("upload")]


def test_llama_index_s_query_engine_prompts_with_the_passage(served):
    retriever = llama_index.LatefleetRetriever(served.client, search_kwargs={"ids": ["7"]})
    engine = RetrieverQueryEngine.from_args(retriever, llm=MockLLM())  # which repeats its prompt
    assert "search index error" in str(engine.query("which error?"))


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
