"""The public services, through every interface."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from coordinator import Searcher
from coordinator.routing import replica
from coordinator.routing.connection import Connection
from latefleet import (
    AsyncClient,
    DeadlineExceeded,
    InvalidArgument,
    LatefleetError,
)
from latefleet.api.addresses import split_address
from latefleet.v1 import retrieval_pb2, retrieval_pb2_grpc, shard_pb2
from tests.support.fleet import Fleet
from tests.support.topics import DIM, METADATA, TOPICS, ranking, write_topics
from tests.support.waiting import eventually

ONES = np.ones((2, DIM), np.float32)


class Blocking:
    """An AsyncClient behind the methods of the other two."""

    def __init__(self, address):
        self._address = address

    def __getattr__(self, name):
        async def call(client, *args, **kwargs):
            async with client:
                return await getattr(client, name)(*args, **kwargs)

        return lambda *args, **kwargs: asyncio.run(
            call(AsyncClient(self._address), *args, **kwargs)
        )


@pytest.fixture(scope="module")
def fleet(topics):
    with Fleet(topics.index) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def local(topics):
    return Searcher.open(topics.index, shards=2)


@pytest.fixture(params=["Client", "AsyncClient", "Searcher"])
def api(request, fleet, local):
    apis = {"Client": fleet.client, "AsyncClient": Blocking(fleet.address)}
    return apis.get(request.param, local)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": np.int64(40), "ncells": 1, "centroid_threshold": 0.0, "ndocs": 50},
        {"max_vectors": 100, "effort": 2.5},
        {"exhaustive": True},
    ],
)
def test_every_interface_gives_the_same_hits_and_counters(api, local, topics, options):
    result, expected = (side.search(topics.query(9), **options) for side in (api, local))
    assert result.hits == expected.hits
    assert result.generation == expected.generation
    for name in ("cells_probed", "vectors_rescored", "budget_reached"):
        assert getattr(result.trace, name) == getattr(expected.trace, name)
    assert list(result.trace.stages) == list(expected.trace.stages)
    assert sum(result.trace.stages.values()) == pytest.approx(result.trace.latency_ms)
    assert min(result.trace.stages.values()) >= 0
    assert result.trace.rescored_docs == sum(part.rescored_docs for part in result.trace.shards)


@pytest.mark.parametrize(
    ("query", "options", "cause"),
    [
        (" \n", {}, "query is empty"),
        (np.empty((0, DIM)), {}, "query is empty"),
        ("a\ud800", {}, "not valid Unicode"),
        ("a" * 100_001, {}, "100,001 characters"),
        ("words", {}, "no model"),
        (None, {}, "text or a"),
        (ONES * 1j, {}, "real numbers"),
        ([[1.0], [1.0, 2.0]], {}, "cannot be read"),
        (ONES[0], {}, r"shape \[tokens, dim\]"),
        (ONES[:, :5], {}, "dimension 5.*dimension 32"),
        (ONES * np.float32([[1], [np.nan]]), {}, "vector 1 holds NaN"),
        (ONES * np.inf, {}, "vector 0 holds infinity"),
        (np.full((1, DIM), 1e300), {}, "does not fit float32"),
        (np.full((1, DIM), 1e-300), {}, "does not fit float32"),
        (np.ones((8_193, DIM)), {}, "8,193 vectors"),
        (ONES, {"k": 0}, "k must be"),
        (ONES, {"k": 2**40}, "k must be"),
        (ONES, {"centroid_threshold": np.nan}, "centroid_threshold"),
        (ONES, {"centroid_threshold": "x"}, "centroid_threshold"),
        (ONES, {"effort": "high"}, "effort"),
        (ONES, {"exhaustive": "no"}, "exhaustive"),
        (ONES, {"query_maxlen": 0}, "query_maxlen"),
    ],
    ids=lambda value: (
        value if isinstance(value, str) and value.isprintable() and len(value) < 40 else ""
    ),
)
def test_a_bad_request_names_its_cause(api, query, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        api.search(query, **options)


def test_a_batch_past_one_call_scores_as_single_searches_do(api, local, topics):
    queries = [topics.query(n % TOPICS) for n in range(300)]
    alone = [ranking(local.search(query, k=3)) for query in queries[:TOPICS]]
    assert [ranking(result) for result in api.search_batch(queries, k=3)] == alone * 15
    assert api.search_batch([]) == []
    with pytest.raises(InvalidArgument, match=r"query 1 of the batch.*empty"):
        api.search_batch([ONES, ""])
    with pytest.raises(InvalidArgument, match="must be a list"):
        api.search_batch("one query")


def test_get_keeps_order_and_metadata_exactly(api, topics):
    first, last = topics.documents[0], topics.documents[-1]
    found = api.get([last.id, "absent", first.id, last.id])
    assert found == [last, None, first, last]
    assert repr(found[0].metadata) == repr(METADATA)
    assert api.get([]) == []
    for wrong in ("d1", [1]):
        with pytest.raises(InvalidArgument, match="ids"):
            api.get(wrong)


def test_status_lists_every_shard(api):
    status = api.status()
    assert (status.documents, status.dim, status.model) == (600, DIM, "")
    assert [(shard.shard, shard.state) for shard in status.shards] == [(0, "ready"), (1, "ready")]
    assert sum(shard.vectors for shard in status.shards) == status.vectors


def test_concurrent_searches_get_their_own_answers(fleet, local, topics):
    queries = [topics.query(n % TOPICS) for n in range(160)]
    with ThreadPoolExecutor(80) as threads:
        results = list(threads.map(fleet.client.search, queries))
    assert [r.hits for r in results] == [r.hits for r in local.search_batch(queries)]


def test_ten_thousand_hits_with_text_pass_four_mebibytes(tmp_path):
    topics = write_topics(tmp_path / "index", documents=10_500, text_bytes=1_000)
    with Fleet(topics.index) as fleet:
        hits = fleet.client.search(topics.query(0), k=10_000).hits
    assert len({hit.id for hit in hits}) == 10_000
    assert {len(hit.text) for hit in hits} == {1_000}


def test_raw_requests_default_k_and_may_differ_within_a_batch(fleet):
    stub = retrieval_pb2_grpc.RetrievalStub(fleet.channel)
    vectors = {"dim": DIM, "values": [1.0] * DIM}
    requests = [{"vectors": vectors}, {"vectors": vectors, "k": 3}, {"vectors": vectors}]
    reply = stub.SearchBatch(retrieval_pb2.SearchBatchRequest(requests=requests))
    assert [len(response.hits) for response in reply.responses] == [10, 3, 10]


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([{}], "query is empty"),
        ([{"query": "a", "k": 0}], "k must be"),
        ([{"query": "a", "k": -1}], "k must be"),
        ([{"vectors": {"values": [1.0]}}], "dim is missing"),
        ([{"vectors": {"dim": DIM, "data": b"123"}}], "not a multiple"),
        ([{"vectors": {"dim": 1, "data": b"1234", "values": [1.0]}}], "both"),
        ([{"vectors": {"dim": DIM, "values": [np.nan] * DIM}}], "NaN"),
        ([{"query": "a"}] * 257, "257 queries"),
        ([{"query": "a", "k": 60_000}] * 2, "120,000 hits"),
    ],
)
def test_the_server_checks_what_other_clients_send(fleet, requests, cause):
    stub = retrieval_pb2_grpc.RetrievalStub(fleet.channel)
    calls = [(stub.SearchBatch, retrieval_pb2.SearchBatchRequest(requests=requests))]
    if len(requests) == 1:
        calls.append((stub.Search, retrieval_pb2.SearchRequest(**requests[0])))
    for method, request in calls:
        with pytest.raises(grpc.RpcError) as raised:
            method(request)
        assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in raised.value.details()


def test_a_second_server_cannot_share_the_port(fleet):
    second = fleet.coordinator(replace(fleet.options, listen=split_address(fleet.address)))
    with pytest.raises(InvalidArgument, match="in use"):
        second.sync(fleet.routes, {})
    second.drain()


def test_a_slow_search_outlives_the_heartbeat_deadline_but_not_the_callers(fleet, monkeypatch):
    release, search = threading.Event(), fleet.members[1][0].shard.search_batch
    monkeypatch.setattr(replica, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(
        fleet.members[1][0].shard, "search_batch", lambda *ask: release.wait(20) and search(*ask)
    )
    threading.Timer(2.0, release.set).start()
    with pytest.raises(DeadlineExceeded):
        fleet.client.search(ONES, timeout=0.05)
    assert len(fleet.client.search(ONES, exhaustive=True).hits) == 10


def test_a_search_that_fails_on_a_shard_fails_alone(fleet, local, topics, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fleet.members[0][0].shard, "search_batch", lambda *ask: 1 / 0)
        with pytest.raises(LatefleetError, match=r"shard 0 failed: .*division by zero"):
            fleet.client.search(topics.query(19))
    assert fleet.client.search(topics.query(15)).hits == local.search(topics.query(15)).hits


def test_streams_that_ended_while_idle_fail_no_request(fleet):
    view = fleet.server._router.view.key._asdict()
    request = shard_pb2.ShardRequest(get={"values": ["d1"]}, view=view).SerializeToString()
    inbox = SimpleQueue()

    def deliver(*outcome):
        inbox.put(outcome)

    with closing(Connection(fleet.members[0][0].endpoint.address, fleet.secret)) as connection:
        for _ in [connection.send(request, deliver) for _ in range(5)]:
            stream, expected = inbox.get(timeout=30)
            stream.release()
        for stream in connection.idle:
            stream.cancel()
        eventually(lambda: all(stream.has_ended for stream in connection.idle))
        fresh = connection.send(request, deliver)
        while (answer := inbox.get(timeout=30))[0] is not fresh:
            pass
        assert answer[1] == expected
        assert expected.ids == ["d1"]
