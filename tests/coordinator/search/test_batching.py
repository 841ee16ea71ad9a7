"""Concurrent searches share requests to shards, and each is answered as it would be alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from coordinator.routing import remote
from coordinator.routing.connection import Stream
from coordinator.search import batching
from latefleet import DeadlineExceeded, InvalidArgument
from latefleet.api.traces import COLUMN, LATENCY, empty_traces
from shard_worker import cancellation
from tests.support.changing import built, document
from tests.support.fleet import Fleet
from tests.support.topics import DIM
from tests.support.waiting import eventually


@pytest.fixture
def patient(monkeypatch):
    """No batch counts as slow or as full, however slow this machine is."""
    monkeypatch.setattr(batching, "_SLOW_SECONDS", (60, 60))
    monkeypatch.setattr(batching, "_BATCH_MS", 10**6)


def waiting(fleet):
    lanes = list(fleet.server._router._batcher._lanes.values())
    return sum(len(batch.calls) for lane in lanes if (batch := lane.waiting))


def fill_the_lane(threads, fleet, query, **options):
    """Two searches are held on the first shard, so that the next ones of their kind wait."""
    (member := fleet.members[0][0]).hold()
    for count in (1, 2):
        threads.submit(fleet.client.search, query, **options)
        eventually(lambda count=count: len(member.entered) == count)
    return member


@pytest.mark.parametrize("shards", [1, 2, 5])
@pytest.mark.parametrize("options", [{}, {"k": 3, "fields": []}, {"filter": {"n": {"ne": 1}}}])
@pytest.mark.usefixtures("two_rounds")
def test_a_shared_batch_gives_each_search_what_it_gets_alone(topics, patient, shards, options):
    queries = [topics.query(n)[: 1 + n] * (1 + n) for n in range(8)]
    asked = [(query, {**options, "normalize": n % 2 == 0}) for n, query in enumerate(queries)]
    with ThreadPoolExecutor(10) as threads, Fleet(topics.index, shards) as fleet:
        alone = [fleet.client.search(query, **given) for query, given in asked]
        member = fill_the_lane(threads, fleet, queries[0], **options)
        shared = [threads.submit(fleet.client.search, query, **given) for query, given in asked]
        eventually(lambda: waiting(fleet) == 8)
        member.release.set()
        for one, other in zip(alone, (each.result() for each in shared), strict=True):
            assert (one.hits, one.warnings) == (other.hits, other.warnings)
            for mine, theirs in zip(one.trace.shards, other.trace.shards, strict=True):
                assert (mine.token_hits, mine.bytes_read) == (theirs.token_hits, theirs.bytes_read)
            assert sum(other.trace.stages.values()) == pytest.approx(other.trace.latency_ms)
            assert min(other.trace.stages.values()) >= 0
        assert 8 in [len(arguments[0]) for arguments in member.entered]


def test_texts_for_a_gpu_are_encoded_in_one_pass_when_their_batch_starts(texts, patient):
    asked = [
        ("river", {}),
        ("the toll bridge", {"normalize": True}),
        ("water", {"query_maxlen": 9}),
    ]
    with ThreadPoolExecutor(6) as threads, Fleet(texts, 1) as fleet:
        alone = [fleet.client.search(text, use_cache=False, **given) for text, given in asked]
        [vectors] = fleet.client.encode(["river"])
        encoding = fleet.server._router.view.encoding
        encoding._is_on_gpu = True
        with patch.object(encoding.loaded, "submit", wraps=encoding.loaded.submit) as passes:
            member = fill_the_lane(threads, fleet, vectors)
            asked.append((vectors, {}))
            shared = [threads.submit(fleet.client.search, each, **given) for each, given in asked]
            eventually(lambda: waiting(fleet) == 4)
            assert not passes.called
            member.release.set()
            for one, other in zip([*alone, alone[0]], shared, strict=True):
                result = other.result()
                assert (result.hits, result.trace.query_tokens) == (
                    one.hits,
                    one.trace.query_tokens,
                )
                assert sum(result.trace.stages.values()) == pytest.approx(result.trace.latency_ms)
            assert fleet.client.search("river").hits == alone[0].hits  # from the cache
            assert [len(call.args[0]) for call in passes.call_args_list] == [3]


@pytest.mark.parametrize(
    "other", [{"k": 3}, {"fields": []}, {"filter": {"n": True}}, {"ids": ["d1"]}, {"effort": 2}]
)
def test_searches_with_other_settings_share_no_batch(topics, patient, other):
    with ThreadPoolExecutor(3) as threads, Fleet(topics.index, 1) as fleet:
        member = fill_the_lane(threads, fleet, topics.query(0), filter={"n": 1})
        threads.submit(fleet.client.search, topics.query(0), **{"filter": {"n": 1}} | other)
        eventually(lambda: len(member.entered) == 3)
        assert not waiting(fleet)
        member.release.set()


def test_a_slow_search_does_not_hold_up_those_behind_it(topics):
    with ThreadPoolExecutor(2) as threads, Fleet(topics.index, 1) as fleet:
        member = fill_the_lane(threads, fleet, topics.query(0))
        del member.shard.search_batch
        assert len(fleet.client.search(topics.query(1), timeout=30).hits) == 10
        member.release.set()


def test_one_callers_fault_fails_no_other_search_of_its_batch(topics, patient):
    with ThreadPoolExecutor(5) as threads, Fleet(topics.index, 1) as fleet:
        search = fleet.members[0][0].shard.search_batch

        def refusing_ones(queries, *rest):
            if any((query == 1).all() for query in queries):
                raise InvalidArgument("all ones")
            return search(queries, *rest)

        fleet.members[0][0].shard.search_batch = refusing_ones
        member = fill_the_lane(threads, fleet, topics.query(0))
        queries = [topics.query(1), np.ones((2, DIM), np.float32), topics.query(2)]
        good, bad, also_good = (threads.submit(fleet.client.search, each) for each in queries)
        eventually(lambda: waiting(fleet) == 3)
        member.release.set()
        assert len(good.result().hits) == len(also_good.result().hits) == 10
        with pytest.raises(InvalidArgument, match="all ones"):
            bad.result()


@pytest.mark.parametrize("stayers", [0, 1])
def test_a_batch_stops_on_its_shard_only_when_all_of_its_callers_have_left(
    topics, patient, stayers
):
    with ThreadPoolExecutor(4) as threads, Fleet(topics.index, 1) as fleet:
        shard, flags, go_on = fleet.members[0][0].shard, [], threading.Event()
        search = shard.search_batch

        def slow_in_batches(queries, *rest):
            if len(queries) > 1:
                flags.append(cancellation.flag())
                go_on.wait(60)
            return search(queries, *rest)

        shard.search_batch = slow_in_batches
        member = fill_the_lane(threads, fleet, topics.query(0))
        first = threads.submit(fleet.client.search, topics.query(1), timeout=2)
        eventually(lambda: waiting(fleet) == 1)
        second = threads.submit(fleet.client.search, topics.query(2), timeout=60 if stayers else 2)
        eventually(lambda: waiting(fleet) == 2)
        member.release.set()
        with pytest.raises(DeadlineExceeded):
            first.result()
        if not stayers:
            eventually(lambda: flags[0][0])
        go_on.set()
        assert not stayers or len(second.result().hits) == 10


def test_a_search_after_a_write_joins_no_batch_of_an_older_generation(tmp_path, patient):
    query = document("new", 1000).vectors
    with ThreadPoolExecutor(4) as threads, Fleet(built(tmp_path, 400), 1) as fleet:
        member = fill_the_lane(threads, fleet, query)
        before = threads.submit(fleet.client.search, query)
        eventually(lambda: waiting(fleet) == 1)
        fleet.client.upsert([document("new", 1000)])
        after = threads.submit(fleet.client.search, query)
        eventually(lambda: len(member.entered) == 3)
        member.release.set()
        assert (before.result().generation, after.result().generation) == (1, 2)


@pytest.mark.usefixtures("two_rounds")
def test_later_rounds_send_the_queries_again_where_a_stream_no_longer_has_them(topics, monkeypatch):
    queries, resumed, resume = [topics.query(n) for n in range(6)], [], Stream.resume
    with Fleet(topics.index, 5) as fleet:
        monkeypatch.setattr(Stream, "resume", lambda *a: resumed.append(resume(*a)) or resumed[-1])
        expected = [each.hits for each in fleet.client.search_batch(queries)]
        assert resumed and all(resumed)
        monkeypatch.setattr(Stream, "resume", lambda *given: False)
        assert [each.hits for each in fleet.client.search_batch(queries)] == expected


@pytest.mark.parametrize("asked", [(0, 19), (0, 5, 10, 15, 19), (19, 0, 19)])
@pytest.mark.usefixtures("two_rounds")
def test_a_batch_too_large_to_keep_is_rescored_with_its_own_queries(topics, monkeypatch, asked):
    queries = [topics.query(n) for n in asked]
    # The deeper round sends each shard only some of the queries, and those would fit.
    monkeypatch.setattr(remote, "_MOST_KEPT_BYTES", sum(each.nbytes for each in queries) - 1)
    with Fleet(topics.index, 5) as fleet:
        alone = [fleet.client.search(query).hits for query in queries]
        assert [each.hits for each in fleet.client.search_batch(queries)] == alone


def test_waits_for_a_core_leave_batches_large_but_slow_queries_shrink_them():
    def note(*shard_ms):
        traces = empty_traces(1, len(shard_ms))
        traces[0, :, LATENCY] = shard_ms
        lane.note([SimpleNamespace(traces=traces)], 0.01)

    lane = batching._Lane()
    note(*[0.2] * 32)
    for held_up in range(32):
        note(*[40 if shard == held_up else 0.2 for shard in range(32)])
        assert lane.usual_ms < 0.5
    for _ in range(15):
        note(40, *[0.2] * 31)
    assert lane.usual_ms == 40


@pytest.mark.parametrize(("queries", "gpu_ms", "usual_ms"), [(1, 1, 1), (32, 4, 0.2), (2, 60, 30)])
def test_a_gpus_time_is_divided_among_its_batch_and_its_wait_is_left_out(queries, gpu_ms, usual_ms):
    lane, traces = batching._Lane(), empty_traces(1, 2)
    traces[0, :, LATENCY] = 0.2, gpu_ms + 15  # the first shard is on a CPU
    traces[0, 1, COLUMN["host"]] = 15
    lane.note([SimpleNamespace(traces=traces)] * queries, 0.02)
    assert lane.usual_ms == usual_ms
