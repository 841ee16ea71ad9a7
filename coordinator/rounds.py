"""The rounds in which a batch of queries is put to the shards: rank, then rescore or fetch."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from coordinator.call import Call
from coordinator.merge import Round, finalists, has_estimates, merge, wholly_taken
from coordinator.shards import Finalists, Shards
from coordinator.shares import choose_detail, could_do_better
from coordinator.traces import Stopwatch
from latefleet.errors import InvalidArgument, Unavailable
from latefleet.results import Detail, Document, ShardResult
from latefleet.settings import SearchSettings
from latefleet.specs import SearchSpec

Reply = TypeVar("Reply")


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
        self._scope, self._fetches = spec.scope, spec.fields != ()
        self._detail = choose_detail(settings, shares, self._fetches)
        asks = {n: (vectors, share) for n, share in shares.items() if n not in call.missing}
        replies = shards.search(asks, spec.scope, self._detail, call)
        if call.missing and not replies:
            raise Unavailable(next(iter(call.missing.values())))
        if spec.scope.filter is not None and not call.missing:
            _check_fields(spec.scope.filter.fields, replies)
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
        """The winners' documents. Estimates become scores on the way, which may change winners."""
        if self._detail == Detail.ESTIMATES and any(map(has_estimates, self.answers)):
            self._rescore()
        elif self._detail != Detail.DOCUMENTS and self._fetches:
            wanted: dict[int, list[str]] = {}
            for ranking in self.winners:
                for identifier, _, shard in ranking:
                    wanted.setdefault(shard, []).append(identifier)
            found = _whole(wanted, self._shards.get(wanted, self._call))
            return {each.id: each for documents in found.values() for each in documents if each}
        results = (one for rounds in self.answers for each in rounds for one in each.values())
        return {each.id: each for result in results for each in result.documents if each}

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
        replies = _whole(asks, self._shards.search(asks, self._scope, self._detail, self._call))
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
        replies = _whole(asks, self._shards.rescore(asks, self._call))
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


def _check_fields(fields: frozenset[str], replies: dict[int, list[ShardResult]]) -> None:
    absent = fields.intersection(*(results[0].absent_fields for results in replies.values()))
    if absent:
        raise InvalidArgument(
            f"the filter names {min(absent)!r:.80}, but no document has that field in its "
            "metadata; check its spelling and letter case"
        )


def _whole(asks: Mapping[int, object], replies: dict[int, Reply]) -> dict[int, Reply]:
    if len(replies) < len(asks):
        raise LostMidway
    return replies
