import asyncio
import runpy
import sys

import pytest

from coordinator import Searcher
from latefleet import langchain
from latefleet.langchain import LatefleetRetriever
from tests.support.texts import write_texts


@pytest.fixture(scope="module")
def searcher(tmp_path_factory):
    return Searcher.open(write_texts(tmp_path_factory.mktemp("texts")))


def test_hits_become_documents_and_keep_their_own_metadata(searcher):
    query = "search index of the"
    documents = LatefleetRetriever(client=searcher, k=100, passages=False).invoke(query)
    hits = searcher.search(query, k=100).hits
    assert [(each.id, each.page_content) for each in documents] == [(h.id, h.text) for h in hits]
    metadata, scores = {each.id: each.metadata for each in documents}, {h.id: h.score for h in hits}
    assert metadata["7"] == {"score": "its own", "largest": 2**63 - 1}
    assert metadata["p3"] == {"score": scores["p3"], "n": 3}


def test_a_long_document_gives_its_best_passage_and_where_that_starts(searcher):
    searcher.upsert([{"id": "page", "text": searcher.get(["long"])[0].text}])
    options = {"ids": ["page", "p3"]}
    retriever = LatefleetRetriever(client=searcher, search_kwargs=options)
    found = {each.id: each for each in retriever.invoke("upload")}
    long, short = searcher.get(options["ids"])
    start, passage = found["page"].metadata["start_index"], found["page"].page_content
    best = searcher.search("upload", ids=["page"]).hits[0].passage
    assert (passage, start) == (best.text, best.start) and len(passage) < len(long.text) / 2
    assert found["p3"].page_content == short.text


def test_the_keywords_of_a_call_win_whether_it_is_awaited_or_not(searcher):
    retriever = LatefleetRetriever(client=searcher, search_kwargs={"k": 2, "exhaustive": True})
    assert len(retriever.invoke("river")) == 2
    for k in (1, 3):  # each in a new event loop
        assert asyncio.run(retriever.ainvoke("river", k=k)) == retriever.invoke("river", k=3)[:k]


def test_a_misplaced_setting_is_refused(searcher):
    with pytest.raises(ValueError, match="filter"):
        LatefleetRetriever(client=searcher, filter={"tenant": "acme"})


def test_without_langchain_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_core.callbacks", None)
    with pytest.raises(ModuleNotFoundError, match="needs the extra `langchain`"):
        runpy.run_path(langchain.__file__)


@pytest.mark.parametrize(
    ("fixed", "given", "expected"),
    [
        ({"filter": {"n": {"lt": 2}}}, {"filter": {"n": {"gt": 0}}}, ["p1"]),
        ({"filter": {"n": 1}}, {"filter": None}, ["p1"]),
        ({"filter": {"n": 1}}, {"filter": {}}, ["p1"]),
        ({"filter": {}}, {"filter": {"n": 1}}, ["p1"]),
        ({"ids": ["p0", "p1"]}, {"ids": ["p1", "p2"]}, ["p1"]),
        ({"ids": ["p1"]}, {"ids": None}, ["p1"]),
        ({"ids": []}, {"ids": ["p1"]}, []),
    ],
)
def test_a_call_can_only_narrow_what_the_retriever_may_find(searcher, fixed, given, expected):
    retriever = LatefleetRetriever(client=searcher, search_kwargs=fixed)
    assert [each.id for each in retriever.invoke("river", **given)] == expected
