from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latefleet import Overloaded, Unavailable
from tests.fleet import Fleet
from tests.topics import DIM
from tests.waiting import eventually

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
