"""The search path over shards whose scores are given, so that the right answer is known."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.search.budgets import ShardSize
from coordinator.search.encoding import QueryEncoding
from coordinator.search.merge import Hits, finalists, rank
from coordinator.search.root import RootSearcher
from coordinator.search.traces import Stopwatch, aggregate
from coordinator.searcher import Searcher
from latefleet.api.shard_results import Contents, Detail, ShardResults
from latefleet.api.traces import COLUMN, empty_traces, whole_trace

pytestmark = pytest.mark.usefixtures("two_rounds")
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

    def search(self, asks, scope, detail, fields, traced_id):
        self.asked.append({shard: settings for shard, (_, settings) in asks.items()})
        return {
            n: self._results(n, [best(self.shards[n], q, settings.k) for q in queries], detail)
            for n, (queries, settings) in asks.items()
        }

    def rescore(self, asks, filter_, fields):
        def scored(n, query, ids):
            return best({i: self.shards[n][i] for i in ids}, query, len(ids))

        return {n: self._results(n, [scored(n, *each) for each in asks[n]]) for n in asks}

    def get(self, ids, filter_, fields):
        return {n: self._results(n, [[(name, 0.0) for name in ids[n]]]) for n in ids}

    def _results(self, shard, rankings, detail=Detail.DOCUMENTS):
        ids = [name for ranking in rankings for name, _ in ranking]
        scores = np.array([score for ranking in rankings for _, score in ranking], float)
        counts, traces = list(map(len, rankings)), empty_traces(len(rankings))
        results = ShardResults(np.cumsum([0, *counts]), ids, scores, -np.ones(len(counts)), traces)
        if detail == Detail.ESTIMATES:
            return replace(results, scores=scores - 0.25, margins=np.full(len(counts), 0.5))
        traces[:, COLUMN["rescored_docs"]] = counts
        if detail == Detail.DOCUMENTS:
            self.fetched += ids
            texts = [f"{name} on {shard}".encode() for name in ids]
            sizes = np.array(list(map(len, texts)), np.int64)
            results.contents = Contents(sizes, np.ones(len(ids), bool), texts, [b""] * len(ids))
        return results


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
    scores = np.array([9.0, 8.9, 8.8, 8.0, 7.0, 6.0])
    hits = Hits(np.zeros(6, int), np.repeat([0, 1], 3), list("abcdef"), scores)
    chosen = finalists(hits, rank(hits), np.repeat([-1, 0.1], 3), 1)
    assert hits.take(chosen).ids == ["a", "b", "d", "e"]


def test_evenly_spread_winners_take_one_round():
    shards = ScoredShards([{f"{n}-{i}": i for i in range(50)} for n in range(4)])
    assert len(searcher_over(shards).search(UP, k=20).hits) == 20
    assert len(shards.asked) == 1


def test_stages_follow_the_slowest_shard_of_each_round():
    def row(**values):
        return [values.get(name, 0) for name in COLUMN]

    def took(ms, **counters):
        return row(query_tokens=4, latency_ms=ms, rescore=ms - 1, **counters)

    watch = Stopwatch()
    watch.start -= 0.030
    watch.row += row(fan_out=20.0, merge=1.0, fetch=2.0)
    first = [took(3.0, bytes_read=5), took(7.0), row()]
    rounds = np.array([first, [took(4.0, budget_reached=True), row(), row()]])
    trace = whole_trace(aggregate(rounds, tokens=4, watch=watch))
    assert " ".join(trace.stages) == "queue encode_query fan_out rescore merge fetch unaccounted"
    assert (trace.stages["fan_out"], trace.stages["rescore"]) == (9.0, 9.0)
    assert sum(trace.stages.values()) == pytest.approx(trace.latency_ms)
    assert [shard.latency_ms for shard in trace.shards] == [7.0, 7.0, 0.0]
    assert (trace.query_tokens, trace.bytes_read, trace.budget_reached) == (4, 5, True)


@pytest.mark.parametrize(("method", "fields"), [("rescore", None), ("get", ["metadata"])])
def test_a_shard_that_is_lost_while_fetching_is_not_waited_for_again(method, fields):
    shards = ScoredShards([{f"{n}-{i}": i for i in range(50)} for n in range(4)])
    fetch, asked = getattr(shards, method), []

    def losing_one(ids, *more):
        asked.extend(ids)
        shards.missing[1] = "it did not answer in time"
        return fetch({n: own for n, own in ids.items() if n != 1}, *more)

    setattr(shards, method, losing_one)
    options = {"exhaustive": True, "allow_partial": True, "fields": fields}
    result = searcher_over(shards).search(UP, k=8, **options)
    assert (len(result.hits), result.missing_shards, asked.count(1)) == (8, [1], 1)


@pytest.mark.parametrize("count", [2, 8])
def test_a_hit_of_the_first_round_stays_if_the_deeper_round_misses_it(count):
    shards = ScoredShards([{f"{n}-{i}": n * 100 + i for i in range(50)} for n in range(count)])
    search, top = shards.search, f"{count - 1}-49"

    def missing_it_later(asks, scope, detail, *rest):
        if not shards.asked:
            return search(asks, scope, detail, *rest)
        score = shards.shards[-1].pop(top)
        # As a shard that had to widen its search does, it gives exact scores.
        results = search(asks, scope, Detail.SCORES if count > 2 else detail, *rest)
        shards.shards[-1][top] = score
        return results

    shards.search = missing_it_later
    hits = searcher_over(shards).search(UP, k=20).hits
    assert len(shards.asked) == 2
    assert [(hit.id, hit.score) for hit in hits] == best(shards.shards[-1], UP, 20)
