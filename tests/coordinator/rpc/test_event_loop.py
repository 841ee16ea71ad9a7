"""What must stay off the event loop, and how the searches that run on it end."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coordinator import server
from coordinator.control import Routes
from coordinator.routing.replica import Replica
from coordinator.rpc import responses, retrieval
from coordinator.search import batching, fetch, traces, view
from latefleet import wire
from latefleet.api.specs import search_spec
from latefleet.index.reader import Index
from latefleet.v1 import retrieval_pb2_grpc
from shard_worker import cancellation
from tests.support.fleet import Fleet
from tests.support.topics import DIM
from tests.support.waiting import eventually

ONES = np.ones((2, DIM), np.float32)


@pytest.fixture(scope="module")
def fleet(topics):
    with Fleet(topics.index, 1) as fleet:
        yield fleet


def threads_that_call(monkeypatch, module, name):
    threads, function = [], getattr(module, name)

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return function(*arguments)

    monkeypatch.setattr(module, name, noting)
    return threads


def test_a_search_whose_answer_turns_out_large_moves_to_a_thread(fleet, monkeypatch):
    threads = threads_that_call(monkeypatch, retrieval, "fill_response")
    small = fleet.client.search(ONES).hits
    monkeypatch.setattr(fetch, "_HEAVY_BYTES", 0)
    assert fleet.client.search(ONES).hits == small
    assert [name == "grpc" for name in threads] == [True, False]
    assert fleet.server._threads.held == 0


def test_the_first_search_of_a_view_reads_no_storage(fleet, monkeypatch):
    threads, router = threads_that_call(monkeypatch, view, "shard_sizes"), fleet.server._router
    unread = Index.open(fleet.location)  # as the writer's own index is after a switch
    unread.history = router.view.index.history
    router.set_view(view.IndexView.of(unread, router.view.encoding))
    assert fleet.client.search(ONES).hits
    assert threads == [threading.current_thread().name]


def test_the_loops_kernels_are_loaded_even_if_a_shard_is_down_at_the_start(fleet, monkeypatch):
    warmed = threads_that_call(monkeypatch, server, "fill_response")
    dead, other = fleet.start(1, 0, 0), fleet.coordinator(fleet.options)
    dead.server.stop(None).wait()
    other.sync(Routes(1, 1, 1, (dead.endpoint,)), {})
    other.drain()
    assert warmed == [threading.current_thread().name]
    assert fleet.client.search(ONES).hits
    assert len(responses._serialise.signatures) == len(traces._aggregate.signatures) == 1


def test_a_batch_outlives_the_caller_that_runs_it_and_stops_with_its_last(fleet, monkeypatch):
    def held(queries, *arguments):
        flags.append(cancellation.flag())
        sizes.append(len(queries))
        release.wait(60)
        return search(queries, *arguments)

    def batch_of_two(k):
        calls, before = [], len(sizes)
        for count in (1, 2):
            calls.append(stub.Search.future(wire.encode_search(ONES, search_spec(k))))
            eventually(lambda count=count: fleet.server._threads.held == count)
        eventually(lambda: sizes[before:] == [2])
        return calls

    shard, stub = fleet.members[0][0].shard, retrieval_pb2_grpc.RetrievalStub(fleet.channel)
    flags, sizes, release, search = [], [], threading.Event(), shard.search_batch
    monkeypatch.setattr(shard, "search_batch", held)
    monkeypatch.setattr(batching, "_MOST_QUERIES", 2)
    monkeypatch.setattr(batching, "_SLOW_SECONDS", (60, 60))
    monkeypatch.setattr(batching.Batcher, "_has_room", lambda *_: False)
    try:
        for call in batch_of_two(3):
            call.cancel()
        eventually(lambda: flags[0][0] and fleet.server._threads.held == 0)
        first, second = batch_of_two(4)
        first.cancel()
        eventually(lambda: any(each.call.cancelled for each in list(fleet.server._threads._held)))
    finally:
        release.set()
    assert (len(second.result(30).hits), sizes) == (4, [2, 2])


def test_a_stalled_loop_which_makes_every_heartbeat_late_causes_no_hedges(topics, monkeypatch):
    with ThreadPoolExecutor(1) as thread, Fleet(topics.index, 1, 2) as fleet:
        router, [pair], checks = fleet.server._router, fleet.members, []
        router._layouts[-1].sets[0].hedge_budget, before = 0, router.retries.hedges
        for member in pair:
            member.hold()
        monkeypatch.setattr(Replica, "overdue", lambda *_: checks.append(1) or True)
        found = thread.submit(fleet.client.search, ONES, timeout=30)
        eventually(lambda: len(checks) > 20)
        assert router.retries.hedges == before
        [busy] = eventually(lambda: [each for each in pair if each.entered])
        monkeypatch.setattr(Replica, "overdue", lambda r, _: r._address == busy.endpoint.address)
        pair[busy is pair[0]].release.set()
        assert found.result().hits
