"""Replicas that are slow, dead or replaced, and layouts that change, under running searches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coordinator import Searcher
from latefleet import DeadlineExceeded, InvalidArgument, LayoutRefused, Unavailable
from latefleet.api.specs import EVERYTHING, NO_FIELDS
from shard_worker import cancellation
from tests.support.fleet import Fleet
from tests.support.topics import DIM, ranking
from tests.support.waiting import eventually

ONES = np.ones((2, DIM), np.float32)


def test_a_dead_replica_is_routed_around(topics):
    with Fleet(topics.index, replicas=2) as fleet:
        before = fleet.client.search(ONES).hits
        for replicas in fleet.members:
            replicas[0].server.stop(None).wait()
        assert all(fleet.client.search(ONES).hits == before for _ in range(20))
        down = {replicas[0].endpoint.name for replicas in fleet.members}
        eventually(lambda: fleet.sync().down.keys() == down)
        assert fleet.healthy()


def test_a_slow_replica_is_hedged(topics):
    with Fleet(topics.index, replicas=2) as fleet:
        before, slow = fleet.client.search(ONES).hits, fleet.members[1][0]
        slow.hold()
        eventually(lambda: fleet.client.search(ONES, timeout=30).hits == before and slow.entered)


def test_requests_go_to_the_least_loaded_replica(topics):
    with ThreadPoolExecutor(6) as threads, Fleet(topics.index, 1, 2) as fleet:
        [pair] = fleet.members
        for member in pair:
            member.hold()
        for count in range(1, 7):
            threads.submit(fleet.client.search, ONES, exhaustive=True)
            eventually(lambda count=count: sum(len(member.entered) for member in pair) >= count)
        assert min(len(member.entered) for member in pair) >= 2


def test_a_lost_shard_is_named_until_it_is_replaced(topics):
    with Fleet(topics.index) as fleet:
        before = fleet.client.search(ONES).hits
        assert fleet.healthy()
        fleet.members[1][0].server.stop(None).wait()
        for call in (lambda: fleet.client.search(ONES), lambda: fleet.client.get(["d1"])):
            with pytest.raises(Unavailable, match=r"^shard 1 "):
                call()
        eventually(lambda: not fleet.healthy())
        assert [shard.state for shard in fleet.client.status().shards] == ["ready", "unavailable"]
        fleet.members[1] = [fleet.start(2, 1, 0)]
        fleet.route()
        assert fleet.healthy()
        assert fleet.client.search(ONES).hits == before


@pytest.mark.parametrize(
    ("shards", "step", "options"),
    [
        (2, "search_batch", {}),
        (5, "search_batch", {}),
        (5, "rescore", {}),
        (5, "rescore", {"ndocs": 50}),
        (5, "get", {"ndocs": 50, "fields": ["metadata"]}),
    ],
)
@pytest.mark.usefixtures("two_rounds")
def test_a_partial_search_lists_what_is_missing_and_still_gives_k_hits(
    topics, shards, step, options
):
    with Fleet(topics.index, shards) as fleet:
        lost, query = fleet.members[0][0], topics.query(0)
        everything = ranking(fleet.client.search(query, 600, exhaustive=True))
        held = set(lost.shard.scan(EVERYTHING, "", 10_000, NO_FIELDS).ids)
        assert everything[0][0] in held
        assert fleet.client.search(query, allow_partial=True).missing_shards == []
        setattr(lost.shard, step, lambda *_: lost.server.stop(None).wait(1))
        result = fleet.client.search(query, allow_partial=True, **options)
        assert result.missing_shards == [0]
        assert len(result.hits) == 10
        assert set(ranking(result)) <= {hit for hit in everything if hit[0] not in held}
        exact = fleet.client.search(query, allow_partial=True, exhaustive=True)
        assert ranking(exact) == [hit for hit in everything if hit[0] not in held][:10]


def test_a_partial_search_leaves_out_a_shard_that_would_miss_the_deadline(topics):
    with Fleet(topics.index) as fleet:
        fleet.members[1][0].hold()
        assert fleet.client.search(ONES, allow_partial=True, timeout=3).missing_shards == [1]


def test_a_partial_search_with_no_shard_left_is_unavailable(topics):
    with Fleet(topics.index, shards=1) as fleet:
        fleet.members[0][0].server.stop(None).wait()
        with pytest.raises(Unavailable, match=r"^shard 0 "):
            fleet.client.search(ONES, allow_partial=True)


def test_a_deadline_reaches_the_shard_and_stops_its_kernel(topics):
    with Fleet(topics.index, shards=1) as fleet:
        shard, stopped = fleet.members[0][0].shard, threading.Event()
        search = shard.search_batch

        def search_once_cancelled(*arguments):
            eventually(lambda: cancellation.flag()[0])
            with pytest.raises(DeadlineExceeded):
                search(*arguments)
            stopped.set()
            return []

        shard.search_batch = search_once_cancelled
        with pytest.raises(DeadlineExceeded):
            fleet.client.search(ONES, exhaustive=True, timeout=1)
        assert stopped.wait(30)
        del shard.search_batch
        assert len(fleet.client.search(ONES).hits) == 10


def test_a_search_ends_on_the_layout_that_it_began_with(topics):
    expected = {n: Searcher.open(topics.index, n).search(ONES).hits for n in (2, 3)}
    with ThreadPoolExecutor(1) as thread, Fleet(topics.index) as fleet:
        slow, old = fleet.members[0][0], fleet.sync().using
        slow.hold()
        running = thread.submit(fleet.client.search, ONES)
        eventually(lambda: slow.entered)
        assert fleet.lay_out(3, 1).switched
        assert fleet.client.search(ONES).hits == expected[3]
        assert old < fleet.sync().using
        slow.release.set()
        assert (running.result().hits, len(running.result().trace.shards)) == (expected[2], 2)
        eventually(lambda: old.isdisjoint(fleet.sync().using))


def test_a_layout_with_a_shard_that_does_not_answer_is_not_switched_to(topics):
    with Fleet(topics.index) as fleet:
        fleet.members = [[fleet.start(3, number, 0)] for number in range(3)]
        fleet.members[2][0].server.stop(None).wait()
        assert not fleet.route().switched
        assert len(fleet.client.search(ONES).trace.shards) == 2


def test_scale_waits_for_the_controller_and_one_runs_at_a_time(topics):
    with ThreadPoolExecutor(1) as thread, Fleet(topics.index) as fleet:
        for wrong in ({}, {"shards": 0}, {"replicas": 65}, {"shards": 2, "wait": float("nan")}):
            with pytest.raises(InvalidArgument):
                fleet.client.scale(**wrong)
        asked = thread.submit(fleet.client.scale, replicas=3)
        request = eventually(lambda: fleet.sync().scale)
        assert (request.shards, request.replicas, request.wait_seconds) == (None, 3, None)
        with pytest.raises(LayoutRefused, match="already changing"):
            fleet.client.scale(shards=1)
        assert fleet.sync(refusals={request.id: "no room"}).scale is None
        with pytest.raises(LayoutRefused, match="no room"):
            asked.result()
