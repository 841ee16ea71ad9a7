"""The rounds in which a batch of queries is put to the shards: rank, then rescore or fetch."""

from collections.abc import Mapping
from math import inf
from typing import TypeVar

import numpy as np

from coordinator.diagnostics.matches import matches_size
from coordinator.search.budgets import choose_detail, could_do_better
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import (
    Round,
    finalists,
    has_estimates,
    merge,
    merged_warnings,
    wholly_taken,
)
from coordinator.search.shards import Ask, Finalists, Shards
from coordinator.search.traces import Stopwatch
from latefleet.api.errors import Unavailable
from latefleet.api.results import Detail, Document, ShardResult
from latefleet.api.settings import MAX_ANSWER_BYTES, SearchSettings
from latefleet.api.specs import ALL_FIELDS, NO_FIELDS, FieldSelection, SearchSpec, check_answer

Reply = TypeVar("Reply")
_SURE_TO_FIT = 16  # results, since each brings 1 MiB of documents at most


class LostMidway(Exception):
    """A shard whose hits were already merged has gone missing, so the search must start over."""


class Rounds:
    def __init__(
        self,
        shards: Shards,
        vectors: list[np.ndarray],
        settings: SearchSettings,
        spec: SearchSpec,
        shares: Mapping[int, SearchSettings],
        call: Call,
        watch: Stopwatch,
    ) -> None:
        """Broadcasts the queries and merges the answers."""
        self._shards, self._vectors, self.settings = shards, vectors, settings
        self._call, self._watch = call, watch
        self._scope, self._explains = spec.scope, spec.explain
        self._reading = ALL_FIELDS if spec.fields is None else FieldSelection(spec.fields)
        self._detail = choose_detail(settings, shares, spec.fields != ())
        asks = {n: (vectors, share) for n, share in shares.items() if n not in call.missing}
        replies = self._search(asks)
        if call.missing and not replies:
            raise Unavailable(next(iter(call.missing.values())))
        self.warnings: list[str] = []
        if spec.scope.filter is not None and not call.missing:
            firsts = (results[0] for results in replies.values())
            self.warnings = merged_warnings(spec.scope.filter, firsts)
        watch.lap("fan_out")
        # By query: the rounds so far, and the best of them.
        self.answers: list[list[Round]] = [
            [{shard: results[n] for shard, results in replies.items()}] for n in range(len(vectors))
        ]
        self.winners = [merge(rounds, settings.k) for rounds in self.answers]
        if len(shares) > 1:
            self._ask_again(shares)
        watch.lap("merge")

    def fetch(self) -> dict[str, Document]:
        """The winners' documents. Estimates become scores on the way, which may change winners.

        The last queries lose their place in `winners` if the call allows that, and has no room.
        """
        if self._detail == Detail.ESTIMATES and any(map(has_estimates, self.answers)):
            self._rescore()
        if self._reading == NO_FIELDS and not self._explains:
            return {}
        call, missing = self._call, len(self._call.missing)
        results = [one for rounds in self.answers for each in rounds for one in each.values()]
        if call.room == inf and len(results) <= _SURE_TO_FIT and not self._explains:
            sent = [document for result in results for document in result.documents]
            if len(sent) == sum([len(result.ids) for result in results]):
                return {document.id: document for document in sent}
        fetch = Fetch(self._shards, self._reading, call)
        fetch.note(results)
        sizes = fetch.measure(self.winners)
        if self._explains:
            for n, query in enumerate(self._vectors):
                sizes[n] += matches_size(len(self.winners[n]), len(query))
        sizes = _fitting(sizes, call)
        del self.winners[len(sizes) :]
        documents = fetch.read(self.winners, sum(sizes))
        if len(call.missing) > missing:
            raise LostMidway
        call.room -= sum(sizes)
        return documents

    def _search(self, asks: Mapping[int, Ask]) -> dict[int, list[ShardResult]]:
        return self._shards.search(asks, self._scope, self._detail, self._reading, self._call)

    def _ask_again(self, shares: Mapping[int, SearchSettings]) -> None:
        """Gives the totals to the shards that may hold more hits than their shares let through."""
        settings = self.settings
        again: dict[int, list[int]] = {}
        for n, ([first], winners) in enumerate(zip(self.answers, self.winners, strict=True)):
            for shard in wholly_taken(first, winners, shares):
                if could_do_better(first[shard], shares[shard], settings):
                    again.setdefault(shard, []).append(n)
        if not again:
            return
        asks = {shard: ([self._vectors[n] for n in ns], settings) for shard, ns in again.items()}
        self._watch.lap("merge")
        replies = _whole(asks, self._search(asks))
        self._watch.lap("fan_out")
        for n in self._add_round(again, replies):
            self.winners[n] = merge(self.answers[n], settings.k)

    def _rescore(self) -> None:
        asks: dict[int, Finalists] = {}
        asked: dict[int, list[int]] = {}
        for n, query in enumerate(self._vectors):
            for shard, ids in finalists(self.answers[n], self.settings.k).items():
                asks.setdefault(shard, []).append((query, ids))
                asked.setdefault(shard, []).append(n)
        self._watch.lap("merge")
        replies = _whole(asks, self._shards.rescore(asks, None, self._reading, self._call))
        self._watch.lap("fan_out")
        for n in self._add_round(asked, replies):
            self.winners[n] = merge(self.answers[n][-1:], self.settings.k)
        self._watch.lap("merge")

    def _add_round(
        self, asked: dict[int, list[int]], replies: dict[int, list[ShardResult]]
    ) -> list[int]:
        """`asked` lists, by shard, the queries that its replies are to. Returns them all."""
        added: dict[int, Round] = {}
        for shard, results in replies.items():
            for n, result in zip(asked[shard], results, strict=True):
                added.setdefault(n, {})[shard] = result
        for n, answers in added.items():
            self.answers[n].append(answers)
        return list(added)


def _fitting(sizes: list[int], call: Call) -> list[int]:
    """The sizes of the first queries' answers, as many as the call has room for."""
    total = 0
    for count, size in enumerate(sizes):
        check_answer(size)
        if (total := total + size) > call.room:
            if not call.allow_fewer:
                check_answer(MAX_ANSWER_BYTES - int(call.room) + sum(sizes))
            return sizes[:count]
    return sizes


def _whole(asks: Mapping[int, object], replies: dict[int, Reply]) -> dict[int, Reply]:
    if len(replies) < len(asks):
        raise LostMidway
    return replies
