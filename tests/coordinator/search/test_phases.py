"""The search path over shards whose scores are given, so that the right answer is known."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.search.budgets import ShardSize
from coordinator.search.encoding import QueryEncoding
from coordinator.search.merge import finalists
from coordinator.search.root import RootSearcher
from coordinator.search.traces import Stopwatch, aggregate
from coordinator.searcher import Searcher
from latefleet.api.results import Detail, Document, RetrievalTrace, ShardResult

UP, DOWN = np.ones((1, 1), np.float32), -np.ones((1, 1), np.float32)


def best(scores, query, k):
    scored = [(name, score * float(query[0, 0])) for name, score in scores.items()]
    return sorted(scored, key=lambda pair: (-pair[1], pair[0]))[:k]


class ScoredShards:
    def __init__(self, shards):
        self.shards = shards
        self.sizes = [ShardSize(len(scores), len(scores)) for scores in shards]
        self.asked, self.fetched = [], []
        self.missing = {}

    def session(self, call, allow_partial):
        return self

    def search(self, asks, scope, detail, fields, followed):
        self.asked.append({shard: settings for shard, (_, settings) in asks.items()})
        return {
            n: [self._answer(n, self.shards[n], query, settings.k, detail) for query in queries]
            for n, (queries, settings) in asks.items()
        }

    def rescore(self, asks, filter_, fields):
        return {
            n: [
                self._answer(
                    n, {i: self.shards[n][i] for i in ids}, query, len(ids), Detail.DOCUMENTS
                )
                for query, ids in asked
            ]
            for n, asked in asks.items()
        }

    def _answer(self, shard, held, query, k, detail):
        ids, scores = map(list, zip(*best(held, query, k), strict=True))
        if detail == Detail.ESTIMATES:
            return ShardResult(ids, [score - 0.25 for score in scores], RetrievalTrace(1), 0.5)
        result = ShardResult(ids, scores, RetrievalTrace(1, rescored_docs=len(ids)))
        return self._filled(shard, result) if detail == Detail.DOCUMENTS else result

    def get(self, ids, fields):
        return {n: self._filled(n, ShardResult(ids[n], [], RetrievalTrace())) for n in ids}

    def _filled(self, shard, result):
        self.fetched += result.ids
        result.documents = [Document(name, f"{name} on {shard}") for name in result.ids]
        result.sizes = [len(each.text) for each in result.documents]
        return result


def searcher_over(shards):
    view = SimpleNamespace(generation=1, defaults={}, encoding=QueryEncoding(1, None))
    searcher = Searcher.__new__(Searcher)
    searcher.root = RootSearcher(view, shards)
    return searcher


@given(
    st.dictionaries(st.text(max_size=3), st.integers(-4, 4), max_size=80),
    st.lists(st.integers(0, 80), max_size=7),
    st.booleans(),
    st.integers(1, 90),
)
def test_any_layout_gives_the_true_top_k_with_ties_by_id(scores, cuts, by_topic, k):
    names = sorted(scores, key=scores.get) if by_topic else list(scores)
    bounds = [0, *sorted(cuts), 80]
    held = [names[start:stop] for start, stop in pairwise(bounds)]
    shards = ScoredShards([{name: scores[name] for name in part} for part in held])
    results = searcher_over(shards).search_batch([UP, DOWN], k)
    for query, result in zip([UP, DOWN], results, strict=True):
        assert [(hit.id, hit.score) for hit in result.hits] == best(scores, query, k)
        assert all(hit.text.startswith(f"{hit.id} on ") for hit in result.hits)
        assert len(result.trace.shards) == len(held)
    shards.fetched.clear()
    exact = searcher_over(shards).search(UP, k, exhaustive=True)
    assert exact.hits == results[0].hits
    assert len(shards.fetched) <= 2 * k


def test_a_shard_that_holds_the_topic_is_asked_again_with_the_totals():
    shards = ScoredShards([{f"{n}-{i}": n * 100 + i for i in range(50)} for n in range(4)])
    result = searcher_over(shards).search(UP, k=20, ndocs=40)
    first, second = shards.asked
    assert {(share.k, share.ndocs) for share in first.values()} == {(10, 15)}
    assert {shard: (s.k, s.ndocs) for shard, s in second.items()} == {2: (20, 40), 3: (20, 40)}
    assert [shard.rescored_docs for shard in result.trace.shards] == [10, 10, 30, 30]
    assert result.trace.rescored_docs == 80


def test_many_shards_rescore_only_the_finalists_of_all():
    shards = ScoredShards([{f"{n}-{i}": 8 * i + n for i in range(50)} for n in range(8)])
    result = searcher_over(shards).search(UP, k=10)
    assert [hit.score for hit in result.hits] == list(range(399, 389, -1))
    assert result.trace.rescored_docs == len(shards.fetched) == 12


def test_low_estimates_are_not_cut_against_another_shards_exact_scores():
    exact = ShardResult(["a", "b", "c"], [9.0, 8.9, 8.8], RetrievalTrace())
    estimated = ShardResult(["d", "e", "f"], [8.0, 7.0, 6.0], RetrievalTrace(), margin=0.1)
    assert finalists([{0: exact, 1: estimated}], 1) == {0: ["a", "b"], 1: ["d", "e"]}


def test_evenly_spread_winners_take_one_round():
    shards = ScoredShards([{f"{n}-{i}": i for i in range(50)} for n in range(4)])
    assert len(searcher_over(shards).search(UP, k=20).hits) == 20
    assert len(shards.asked) == 1


def test_stages_follow_the_slowest_shard_of_each_round():
    def took(ms, **counters):
        trace = RetrievalTrace(4, latency_ms=ms, stages={"rescore": ms - 1}, **counters)
        return ShardResult([], [], trace)

    watch = Stopwatch()
    watch.start -= 0.030
    watch.ms.update(fan_out=20.0, merge=1.0, fetch=2.0)
    rounds = [{0: took(3.0, bytes_read=5), 1: took(7.0)}, {0: took(4.0, budget_reached=True)}]
    trace = aggregate(rounds, shards=3, tokens=4, watch=watch)
    assert " ".join(trace.stages) == "queue encode_query fan_out rescore merge fetch unaccounted"
    assert (trace.stages["fan_out"], trace.stages["rescore"]) == (9.0, 9.0)
    assert sum(trace.stages.values()) == pytest.approx(trace.latency_ms)
    assert [shard.latency_ms for shard in trace.shards] == [7.0, 7.0, 0.0]
    assert (trace.query_tokens, trace.bytes_read, trace.budget_reached) == (4, 5, True)
