"""The phases in which a batch of queries is put to the shards: broadcast, merge and fetch."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from coordinator.diagnostics.matches import matches_size
from coordinator.search.budgets import Budgets, could_do_better
from coordinator.search.call import Call
from coordinator.search.fetch import AnswerBudget, Fetch
from coordinator.search.merge import Hits, Ranking, Reply, finalists, merged_warnings, rank
from coordinator.search.shards import Finalists, Session, ShardSearch
from coordinator.search.traces import Stopwatch
from latefleet.api.errors import Unavailable
from latefleet.api.shard_results import Detail, ShardResults
from latefleet.api.specs import ALL_FIELDS, NO_FIELDS, FieldSelection, SearchSpec, check_answer
from latefleet.api.traces import COLUMN, empty_traces

_FIRST, _DEEPER, _RESCORE = range(3)  # the rounds that a search can have


class ShardLost(Exception):
    """A partial search lost a shard whose hits it had merged, and must start again."""


class Phases:
    """The requests that one batch of queries makes. A round is one to each of some shards."""

    def __init__(
        self,
        session: Session,
        shards: int,
        vectors: list[np.ndarray],
        spec: SearchSpec,
        budgets: Budgets,
        watch: Stopwatch,
        traced_id: str | None = None,
    ) -> None:
        self._session, self.vectors, self._spec = session, vectors, spec
        self._budgets, self._watch, self._traced_id = budgets, watch, traced_id
        self.fields = ALL_FIELDS if spec.fields is None else FieldSelection(spec.fields)
        self.replies: list[Reply] = []  # of all rounds
        self.traces = empty_traces(len(vectors), 3 if shards > 1 else 1, shards)  # by round

    def broadcast(self) -> Hits:
        """Sends every query to every shard, with that shard's budget."""
        vectors, missing = self.vectors, self._session.missing
        budgets = self._budgets.by_shard.items()
        results = self._search({n: (vectors, own) for n, own in budgets if n not in missing})
        if missing and not results:
            raise Unavailable(next(iter(missing.values())))
        return self._add_round(_FIRST, dict.fromkeys(results, np.arange(len(vectors))), results)

    def merge(self, hits: Hits) -> Hits:
        """Each query's best documents, best first. It may take further rounds to find them."""
        k, estimates = self._budgets.total.k, self._budgets.detail == Detail.ESTIMATES
        if len(self._budgets.by_shard) > 1:  # a lone shard's hits are in order already
            ranking, kept = rank(hits), np.arange(len(hits.ids))
            if deeper := self._held_back(hits, ranking):
                hits = Hits.join([hits, self._search_deeper(deeper)])
                hits = hits.take(kept := hits.distinct())
                ranking = rank(hits)
            if estimates and ((margins := self._margins()[kept]) >= 0).any():
                hits = self._rescore(hits, finalists(hits, ranking, margins, k))
                ranking = rank(hits)
            hits = hits.take(ranking.best(k))
        self._watch.lap("merge")
        return hits

    def fetch(self, winners: Hits, call: Call, budget: AnswerBudget | None) -> tuple[Hits, int]:
        """The winners with their documents, for as many queries as fit the `budget`."""
        explains, count = self._spec.explain, len(self.vectors)
        if self.fields == NO_FIELDS and not explains:
            return winners, count
        fetch = Fetch(self._session, self.fields, call, self.vectors)
        missing = len(self._session.missing)
        measured, sizes = fetch.measure(winners).tolist(), []
        for query, (start, stop) in zip(
            self.vectors, pairwise(winners.offsets(count)), strict=True
        ):
            matches = matches_size(stop - start, len(query)) if explains else 0
            sizes.append(sum(measured[start:stop]) + matches)
        if budget is None:
            check_answer(max(sizes))
        elif (count := budget.count_fitting(sizes)) < len(sizes):
            winners = winners.take(np.flatnonzero(winners.queries < count))
        fetch.read(winners, size := sum(sizes[:count]))
        if len(self._session.missing) > missing:
            raise ShardLost
        if budget is not None:
            budget.spend(size)
        return winners, count

    def warnings(self) -> list[str]:
        """A partial search has none, since the missing shards may hold what the others lack."""
        filter_ = self._spec.scope.filter
        return (
            merged_warnings(filter_, self.replies) if filter_ and not self._session.missing else []
        )

    def another(self, spec: SearchSpec, budgets: Budgets) -> "Phases":
        """A new search for the same queries."""
        return Phases(self._session, self.traces.shape[2], self.vectors, spec, budgets, self._watch)

    def _search(self, searches: Mapping[int, ShardSearch]) -> dict[int, ShardResults]:
        detail, scope = self._budgets.detail, self._spec.scope
        return self._session.search(searches, scope, detail, self.fields, self._traced_id)

    def _held_back(self, hits: Hits, ranking: Ranking) -> dict[int, list[int]]:
        """By shard, the queries for which it may hold more winners than its budget let through."""
        (total, budgets, _), shards = self._budgets, self.traces.shape[2]
        best = ranking.best(total.k)
        won = np.bincount(hits.queries[best] * shards + hits.shards[best])
        asked: dict[int, list[int]] = {}
        for pair in (won >= min(own.k for own in budgets.values())).nonzero()[0].tolist():
            n, shard = divmod(pair, shards)
            was_cut = bool(self.traces[n, _FIRST, shard, COLUMN["budget_reached"]])
            if could_do_better(won[pair], was_cut, budgets[shard], total):
                asked.setdefault(shard, []).append(n)
        return asked

    def _search_deeper(self, asked: dict[int, list[int]]) -> Hits:
        """Searches again with the whole budget, which may still miss a hit of the first round."""
        total = self._budgets.total
        searches = {shard: ([self.vectors[n] for n in ns], total) for shard, ns in asked.items()}
        self._watch.lap("merge")
        arrays = {shard: np.array(queries) for shard, queries in asked.items()}
        return self._add_round(_DEEPER, arrays, self._search(searches))

    def _margins(self) -> np.ndarray:
        """One for each hit of the rounds so far."""
        results = [reply.results for reply in self.replies]
        return np.concatenate(
            [own.margins.repeat(own.offsets[1:] - own.offsets[:-1]) for own in results]
        )

    def _rescore(self, hits: Hits, chosen: np.ndarray) -> Hits:
        """Has those hits scored in full."""
        ids: dict[int, dict[int, list[str]]] = {}  # by shard and query
        columns = (each.tolist() for each in (chosen, hits.shards[chosen], hits.queries[chosen]))
        for at, shard, n in zip(*columns, strict=True):
            ids.setdefault(shard, {}).setdefault(n, []).append(hits.ids[at])
        requests: dict[int, Finalists] = {
            shard: [(self.vectors[n], each) for n, each in own.items()]
            for shard, own in ids.items()
        }
        asked = {shard: np.array(list(own)) for shard, own in ids.items()}
        self._watch.lap("merge")
        return self._add_round(_RESCORE, asked, self._session.rescore(requests, None, self.fields))

    def _add_round(
        self, round_: int, asked: Mapping[int, np.ndarray], results: Mapping[int, ShardResults]
    ) -> Hits:
        """`asked` lists the queries that each shard was sent."""
        if len(results) < len(asked):
            raise ShardLost
        self._watch.lap("fan_out")
        replies = [Reply(shard, asked[shard], own) for shard, own in results.items()]
        for shard, queries, own in replies:
            self.traces[slice(None) if round_ == _FIRST else queries, round_, shard] = own.traces
        self.replies += replies
        return Hits.of(replies)
