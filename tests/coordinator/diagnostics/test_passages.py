"""Every call agrees on a long document's best passage."""

import shutil

import grpc
import numpy as np
import pytest

from coordinator import Searcher
from latefleet.v1 import retrieval_pb2, retrieval_pb2_grpc
from shard_worker.documents import field_reader
from tests.support.builds import build
from tests.support.fleet import Fleet
from tests.support.web import call

FILLER = "\U0001f600 The of and caf\u00e9 in for on to a is. " * 9
NEEDLE = "Upload part error with river water."
TEXT = f"Toll bridge\n{FILLER}\n\n{FILLER}\n\n{FILLER}{NEEDLE}\n\n{FILLER}"
QUERY = "upload part error toll"


@pytest.fixture(scope="module")
def index(texts, tmp_path_factory):
    index = shutil.copytree(texts, tmp_path_factory.mktemp("passages") / "index")
    with Searcher.open(index) as searcher:
        [given] = searcher.encode([QUERY])
        documents = [{"id": "page", "text": TEXT}, {"id": "given", "text": "x", "vectors": given}]
        searcher.upsert(documents)
    return index


@pytest.fixture(scope="module")
def fleet(index):
    with Fleet(index, 5, http=("127.0.0.1", 0)) as fleet:
        yield fleet


def check_matches(hit):
    """They add up, and lie in the passage or the title, where the query's words are."""
    assert NEEDLE in hit.passage.text == TEXT[hit.passage.start : hit.passage.end]
    assert hit.passage.start > 0 and hit.passage.end < len(TEXT)
    assert sum(match.score for match in hit.matches) == pytest.approx(hit.score, abs=1e-3)
    starts = {match.query_token: match.start for match in hit.matches}
    assert starts["upload"] == TEXT.index("Upload") and starts["toll"] == 0
    placed = [match for match in hit.matches if match.token]
    assert all(TEXT[match.start : match.end] == match.token for match in placed)
    assert all(m.end <= 11 or hit.passage.start <= m.start < hit.passage.end for m in placed)


@pytest.mark.usefixtures("two_rounds")
@pytest.mark.parametrize("options", [{}, {"exhaustive": True}, {"offset": 1}, {"group_by": "n"}])
@pytest.mark.parametrize("fits", [True, False])
def test_a_hit_has_its_best_passage_however_it_is_fetched(index, fleet, options, fits, monkeypatch):
    local = Searcher.open(index)
    expected = {hit.id: hit.passage for hit in local.search(QUERY, 100, exhaustive=True).hits}
    assert NEEDLE in expected["page"].text and expected["given"] is None
    assert (expected["7"].text, expected["7"].start, expected["7"].end) == (
        "search index error",
        0,
        18,
    )
    if not fits:
        monkeypatch.setattr(field_reader, "_REPLY_BYTES", -(2**20))
    for api in (local, fleet.client):
        for fields in (None, ["passage"]):
            for result in api.search_batch([QUERY, QUERY], 5, fields=fields, **options):
                assert "page" in {hit.id for hit in result.hits}
                assert all(hit.passage == expected[hit.id] for hit in result.hits)
                assert all(bool(hit.text) == (fields is None) for hit in result.hits)
        assert {hit.passage for hit in api.search(QUERY, fields=["metadata"]).hits} == {None}


def test_explain_rerank_and_why_keep_to_the_best_passage(fleet):
    client = fleet.client
    [hit] = client.search(QUERY, ids=["page"], explain=True).hits
    check_matches(hit)
    [stored], [query] = client.get(["page"], vectors=True), client.encode([QUERY])
    parts = np.sum(query * stored.vectors[[match.vector for match in hit.matches]], axis=1)
    assert parts.sum() == pytest.approx(hit.score, abs=1e-3)
    assert client.rerank(QUERY, ["page", "p1"], k=1, explain=True).hits == [hit]
    assert client.rerank(QUERY, ["page"], fields=[], explain=True).hits[0].matches == hit.matches
    assert client.why(QUERY, "page").score == hit.score


def test_a_text_is_reranked_by_its_best_passage(fleet):
    hit, short, empty = fleet.client.rerank(QUERY, texts=["", TEXT, "the"], explain=True).hits
    check_matches(hit)
    alone = fleet.client.rerank(QUERY, texts=[f"Toll bridge\n{hit.passage.text}"]).hits[0]
    assert hit.score == pytest.approx(alone.score, abs=1e-3)
    assert (short.passage.text, empty.passage.text, empty.matches) == ("the", "", [])


def test_matches_are_right_in_a_pooled_passage(texts, tmp_path):
    (tmp_path / "page.txt").write_text(TEXT)
    build([tmp_path / "page.txt"], tmp_path / "index", model=str(texts.with_name("model")), pool=2)
    [hit] = Searcher.open(tmp_path / "index").search(QUERY, explain=True).hits
    check_matches(hit)


def test_dspy_is_given_the_passage(fleet):
    [hit] = call(fleet.url, "/api/search", {"query": QUERY, "ids": ["page"]}).json["topk"]
    assert NEEDLE in hit["text"] == hit["long_text"] == hit["passage"]["text"] != TEXT
    [short] = call(fleet.url, "/api/search", {"query": QUERY, "ids": ["7"]}).json["topk"]
    assert short["text"] == short["long_text"] == "search index error"


def test_a_short_documents_text_is_sent_once_over_grpc_and_filled_in_for_json(fleet):
    request = retrieval_pb2.SearchRequest(query=QUERY, k=100)
    with grpc.insecure_channel(fleet.address) as channel:
        hits = retrieval_pb2_grpc.RetrievalStub(channel).Search(request).hits
    [hit] = [each for each in hits if each.id == "7"]
    assert (hit.text, hit.passage.end) == ("search index error", 18)
    assert not hit.passage.HasField("text")
    for fields in (None, ["passage"]):
        answer = call(fleet.url, "/v1/search", {"query": QUERY, "ids": ["7"], "fields": fields})
        assert answer.json["hits"][0]["passage"] == {"text": hit.text, "start": 0, "end": 18}
