"""What is read for an answer, and the limit on its bytes."""

import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest

from coordinator import Searcher
from latefleet import InvalidArgument
from latefleet.index.writer import write_index
from latefleet.v1 import retrieval_pb2
from latefleet.wire import fill_vectors
from tests.support.changing import DIM, document
from tests.support.fleet import Fleet
from tests.support.shards import tokens

QUERY = tokens(8, DIM, 1000)
MIB = 2**20
COUNT, TEXT = 400, "x" * 50_000


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    documents = [replace(document(n, n, a=n, body=TEXT), text=TEXT) for n in range(COUNT)]
    documents.append(replace(document("book", length=5000), text="x" * MIB))
    folder = tmp_path_factory.mktemp("large")
    write_index(folder, documents, [each.vectors for each in documents])
    return folder


@pytest.fixture(scope="module")
def fleet(index):
    with Fleet(index, 3) as fleet:
        yield fleet


@pytest.fixture(scope="module", params=["client", "searcher"])
def api(request, index, fleet):
    api = fleet.client if request.param == "client" else Searcher.open(index, 2)
    api.search(QUERY, explain=True)  # loads the kernels
    api.rerank(QUERY, ["0"])
    return api


@pytest.fixture
def small_limit(monkeypatch):
    for module in ("latefleet.api.specs", "coordinator.search.fetch"):
        monkeypatch.setattr(f"{module}.MAX_ANSWER_BYTES", 5 * MIB)


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("repeats", "vectors"), [(300, False), (250, True)])
def test_repeated_ids_count_and_are_refused_before_they_are_read(api, repeats, vectors):
    with allocating_under(4 * MIB), pytest.raises(InvalidArgument, match="limit is 256 MiB"):
        api.get(["book"] * repeats, vectors=vectors)


def test_documents_too_large_to_come_at_once_are_fetched_whole(api):
    ids = ["book", "absent", *map(str, range(100)), "book"]
    book, absent, *others, again = api.get(ids, vectors=True)
    assert (len(book.text), len(book.vectors), absent, again) == (MIB, 5000, None, book)
    assert [(each.text, each.metadata["a"]) for each in others] == [(TEXT, n) for n in range(100)]
    for options in ({}, {"exhaustive": True}, {"explain": True}):
        hits = api.search(QUERY, 60, **options).hits
        assert len(hits) == 60 and all(len(hit.text) >= len(TEXT) for hit in hits)


def test_only_the_fields_asked_for_are_read(api):
    with allocating_under(4 * MIB):
        results = api.search_batch([QUERY] * 3, COUNT + 1, fields=["metadata.a"])
        results.append(api.rerank(QUERY, map(str, range(COUNT)), fields=["metadata.a"]))
    for result in results:
        found = {hit.id: hit.metadata for hit in result.hits if hit.id != "book"}
        assert found == {str(n): {"a": n} for n in range(COUNT)}


def test_a_rerank_reads_only_its_winners(api):
    with allocating_under(MIB):
        [hit] = api.rerank(QUERY, map(str, range(COUNT)), k=1).hits
    assert hit.text == TEXT


def test_too_many_hits_are_refused_before_they_are_read(api, small_limit):
    for ask in (
        lambda: api.search(QUERY, COUNT),
        lambda: api.search_batch([QUERY], COUNT, exhaustive=True),
        lambda: api.rerank(QUERY, map(str, range(COUNT))),
        lambda: api.search(tokens(300, DIM, 1), 100, fields=[], explain=True),
    ):
        with allocating_under(12 * MIB), pytest.raises(InvalidArgument, match="limit is 5 MiB"):
            ask()


def test_a_batch_is_refused_or_cut_short_where_its_answer_is_full(fleet, small_limit):
    batch = retrieval_pb2.SearchBatchRequest()
    for k in (10, 10, 10, 11, 11, 10):
        request = batch.requests.add(k=k, filter_json='{"a": {"gte": 0}}')
        fill_vectors(request.vectors, QUERY)
    send = fleet.client._calls._retrieval.SearchBatch
    with pytest.raises(grpc.RpcError, match="limit is 5 MiB"):
        send(batch)
    batch.allow_fewer = True
    assert [len(each.hits) for each in send(batch).responses] == [10, 10, 10, 11, 11]


def test_a_list_whose_answers_together_pass_the_limit_is_answered_whole(api, small_limit):
    results = api.search_batch([QUERY] * 9, 20)
    assert [len(result.hits) for result in results] == [20] * 9


def test_an_index_with_many_centroids_takes_shorter_queries(index, monkeypatch):
    searcher, long = Searcher.open(index), tokens(716, DIM, 1)
    assert searcher.search(long, 1).hits
    monkeypatch.setattr("latefleet.codec.codebook.Codebook.ncentroids", 3_000_000)
    assert searcher.rerank(long[:715], ["1"]).hits
    for ask in (searcher.search, lambda query: searcher.rerank(query, ["1"])):
        with allocating_under(MIB), pytest.raises(InvalidArgument, match="at most 715"):
            ask(long)
