import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latefleet import DeadlineExceeded, Overloaded, Unavailable
from tests.support.fleet import Fleet
from tests.support.topics import DIM
from tests.support.waiting import eventually
from tests.support.web import call as http

ONES = np.ones((2, DIM), np.float32)


def test_past_its_queue_a_server_refuses_searches_and_answers_health_and_status(topics):
    with (
        ThreadPoolExecutor(5) as threads,
        Fleet(topics.index, shards=1, max_concurrent=2, max_queued=3) as fleet,
    ):
        [[member]] = fleet.members
        member.hold()
        admitted = [threads.submit(fleet.client.search, ONES) for _ in range(5)]
        eventually(lambda: fleet.server._threads.held == 5 and len(member.entered) == 2)
        for call in (lambda: fleet.client.search(ONES), lambda: fleet.client.get(["d1"])):
            with pytest.raises(Overloaded, match="5 requests"):
                call()
        assert fleet.healthy()
        assert fleet.client.status(timeout=30).documents == 600
        member.release.set()
        assert {len(each.result().hits) for each in admitted} == {10}
        eventually(lambda: fleet.server._threads.held == 0)


def test_a_request_that_queued_for_most_of_its_deadline_is_refused(topics):
    with ThreadPoolExecutor(1) as thread, Fleet(topics.index, shards=1, max_concurrent=1) as fleet:
        [[member]] = fleet.members
        member.hold()
        thread.submit(fleet.client.search, ONES, timeout=3)
        eventually(lambda: member.entered)
        with pytest.raises(Overloaded, match="over half its deadline"):
            fleet.client.search(ONES, timeout=4)


def test_draining_finishes_the_requests_in_flight_and_takes_no_more(topics):
    with ThreadPoolExecutor(2) as threads, Fleet(topics.index) as fleet:
        member = fleet.members[0][0]
        member.hold()
        running = threads.submit(fleet.client.search, ONES)
        eventually(lambda: member.entered)
        draining = threads.submit(fleet.server.drain)
        with pytest.raises(Unavailable):
            while True:
                fleet.client.status()
        assert not draining.done()
        member.release.set()
        assert len(running.result().hits) == 10
        draining.result()


def hold_heavy(member):
    """Only work at a lowered priority waits. Returns how far it was lowered, for each."""
    shard, entered, member.release = member.shard, [], threading.Event()
    usual = os.nice(0)

    def held(work):
        def run(*arguments):
            if threading.current_thread().name.startswith("background"):
                entered.append(os.nice(0) - usual)
                member.release.wait(60)
            return work(*arguments)

        return run

    for name in ("search_batch", "rescore", "get"):
        setattr(shard, name, held(getattr(shard, name)))
    return entered


HEAVY = {
    "exhaustive": lambda f: f.client.search_batch([ONES] * 2, exhaustive=True),
    "k": lambda f: f.client.search(ONES, 5000),
    "effort": lambda f: f.client.search(ONES, effort=100),
    "ndocs": lambda f: f.client.search(ONES, ndocs=10**5),
    "long query": lambda f: f.client.search(np.ones((4096, DIM), np.float32), 1),
    "batch": lambda f: f.client.search_batch([ONES] * 100),
    "why": lambda f: f.client.why(ONES, "d1"),
    "rerank": lambda f: f.client.rerank(ONES, map(str, range(5000))),
    "get": lambda f: f.client.get(map(str, range(5000))),
    "http": lambda f: http(f.url, "/v1/search", {"vectors": ONES.tolist(), "exhaustive": True}),
}


@pytest.mark.parametrize("kind", HEAVY)
def test_heavy_work_that_runs_or_waits_leaves_plain_searches_their_threads(topics, kind):
    options = {"max_concurrent": 2, "max_queued": 12, "http": ("127.0.0.1", 0)}
    with ThreadPoolExecutor(4) as threads, Fleet(topics.index, 1, **options) as fleet:
        [[member]] = fleet.members
        entered = hold_heavy(member)
        heavy = [threads.submit(HEAVY[kind], fleet) for _ in range(4)]
        eventually(lambda: entered and len(fleet.server._threads._heavy) == 4)
        assert len(fleet.client.search(ONES, timeout=30).hits) == 10
        assert http(fleet.url, "/v1/search", {"vectors": ONES.tolist()}).status == 200
        with pytest.raises(Overloaded, match="4 heavy requests"):
            fleet.client.search(ONES, exhaustive=True)
        assert len(entered) == 1
        assert sys.platform != "linux" or entered[0] == min(10, 19 - os.nice(0))
        member.release.set()
        assert all(each.result() for each in heavy)
        eventually(lambda: fleet.server._threads.held == 0)


def test_heavy_work_stops_waiting_when_its_caller_leaves(topics):
    with ThreadPoolExecutor(1) as thread, Fleet(topics.index, 1, max_concurrent=1) as fleet:
        [[member]] = fleet.members
        entered = hold_heavy(member)
        first = thread.submit(fleet.client.search, ONES, exhaustive=True)
        eventually(lambda: entered)
        with pytest.raises(DeadlineExceeded):
            fleet.client.search(ONES, exhaustive=True, timeout=0.2)
        eventually(lambda: fleet.server._threads.held == 1)
        member.release.set()
        assert first.result().hits == fleet.client.search(ONES, exhaustive=True).hits


def test_sixteen_exhaustive_batches_leave_room_for_a_plain_search(topics):
    with ThreadPoolExecutor(16) as threads, Fleet(topics.index, 1) as fleet:
        [[member]] = fleet.members
        search, member.release = member.shard.search_batch, threading.Event()

        def held(queries, settings, *rest):
            if settings.exhaustive:
                member.release.wait(60)
            return search(queries, settings, *rest)

        member.shard.search_batch = held
        heavy = [
            threads.submit(fleet.client.search_batch, [ONES] * 2, exhaustive=True)
            for _ in range(16)
        ]
        eventually(lambda: fleet.server._threads.held == 16)
        assert len(fleet.client.search(ONES, timeout=30).hits) == 10
        member.release.set()
        assert all(each.result() for each in heavy)
