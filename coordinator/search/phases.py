"""The phases in which a batch of queries is put to the shards: broadcast, merge and fetch."""

from collections.abc import Mapping

import numpy as np

from coordinator.diagnostics.matches import matches_size
from coordinator.search.budgets import Budgets, could_do_better
from coordinator.search.call import Call
from coordinator.search.fetch import AnswerBudget, Fetch
from coordinator.search.merge import (
    Round,
    Winner,
    exhausted,
    finalists,
    has_estimates,
    merge,
)
from coordinator.search.shards import Finalists, Session, ShardSearch
from coordinator.search.traces import Stopwatch
from latefleet.api.errors import Unavailable
from latefleet.api.results import Detail, Document, ShardResult
from latefleet.api.specs import ALL_FIELDS, NO_FIELDS, FieldSelection, SearchSpec, check_answer

_SURE_TO_FIT = 16  # shard results, since each brings at most 1 MiB of documents


class ShardLost(Exception):
    """A partial search lost a shard whose hits it had merged, and must start again."""


class Phases:
    """The requests that one batch of queries makes of the shards.

    A round is one request to each of some shards. `answers` has a list of rounds for each query.
    """

    def __init__(
        self,
        session: Session,
        vectors: list[np.ndarray],
        spec: SearchSpec,
        budgets: Budgets,
        watch: Stopwatch,
        followed: str | None = None,
    ) -> None:
        self._session, self._vectors, self._spec = session, vectors, spec
        self._budgets, self._watch, self._followed = budgets, watch, followed
        self._fields = ALL_FIELDS if spec.fields is None else FieldSelection(spec.fields)

    def broadcast(self) -> list[list[Round]]:
        """Sends every query to every shard, with that shard's budget."""
        vectors, missing = self._vectors, self._session.missing
        budgets = self._budgets.by_shard.items()
        replies = self._search({n: (vectors, own) for n, own in budgets if n not in missing})
        if missing and not replies:
            raise Unavailable(next(iter(missing.values())))
        self._watch.lap("fan_out")
        return [[{shard: own[n] for shard, own in replies.items()}] for n in range(len(vectors))]

    def merge(self, answers: list[list[Round]]) -> list[list[Winner]]:
        """Each query's best documents. Any further round that this takes is added to `answers`."""
        k = self._budgets.total.k
        winners = [merge(rounds, k) for rounds in answers]
        if len(self._budgets.by_shard) > 1:
            for n in self._search_deeper(answers, winners):
                winners[n] = merge(answers[n], k)
        if self._budgets.detail == Detail.ESTIMATES and any(map(has_estimates, answers)):
            for n in self._rescore(answers):
                winners[n] = merge(answers[n][-1:], k)
        self._watch.lap("merge")
        return winners

    def fetch(
        self,
        answers: list[list[Round]],
        winners: list[list[Winner]],
        call: Call,
        budget: AnswerBudget | None,
    ) -> tuple[dict[str, Document], int]:
        """The winners' documents, and the number of queries whose answers fit the `budget`."""
        explains, count = self._spec.explain, len(winners)
        if self._fields == NO_FIELDS and not explains:
            return {}, count
        results = [one for rounds in answers for each in rounds for one in each.values()]
        if budget is None and len(results) <= _SURE_TO_FIT and not explains:
            sent = [document for result in results for document in result.documents]
            if len(sent) == sum([len(result.ids) for result in results]):
                return {document.id: document for document in sent}, count
        fetch, missing = Fetch(self._session, self._fields, call), len(self._session.missing)
        fetch.add(results)
        sizes = fetch.measure(winners)
        if explains:
            for n, query in enumerate(self._vectors):
                sizes[n] += matches_size(len(winners[n]), len(query))
        if budget is None:
            check_answer(max(sizes))
        else:
            count = budget.count_fitting(sizes)
        documents = fetch.read(winners[:count], size := sum(sizes[:count]))
        if len(self._session.missing) > missing:
            raise ShardLost
        if budget is not None:
            budget.spend(size)
        return documents, count

    def _search(self, searches: Mapping[int, ShardSearch]) -> dict[int, list[ShardResult]]:
        detail = self._budgets.detail
        return self._session.search(
            searches, self._spec.scope, detail, self._fields, self._followed
        )

    def _search_deeper(self, answers: list[list[Round]], winners: list[list[Winner]]) -> list[int]:
        """Gives the whole budget to the shards that may hold more hits than they were asked for."""
        total, budgets, _ = self._budgets
        asked: dict[int, list[int]] = {}
        for n, [first] in enumerate(answers):
            for shard in exhausted(first, winners[n], budgets):
                if could_do_better(first[shard], budgets[shard], total):
                    asked.setdefault(shard, []).append(n)
        if not asked:
            return []
        searches = {shard: ([self._vectors[n] for n in ns], total) for shard, ns in asked.items()}
        self._watch.lap("merge")
        return self._add_round(answers, asked, self._search(searches))

    def _rescore(self, answers: list[list[Round]]) -> list[int]:
        """Has the documents with the best estimates scored in full."""
        chosen: dict[int, Finalists] = {}
        asked: dict[int, list[int]] = {}
        for n, query in enumerate(self._vectors):
            for shard, ids in finalists(answers[n], self._budgets.total.k).items():
                chosen.setdefault(shard, []).append((query, ids))
                asked.setdefault(shard, []).append(n)
        self._watch.lap("merge")
        return self._add_round(answers, asked, self._session.rescore(chosen, None, self._fields))

    def _add_round(
        self,
        answers: list[list[Round]],
        asked: dict[int, list[int]],
        replies: dict[int, list[ShardResult]],
    ) -> list[int]:
        """`asked` lists the queries that each shard was sent. Returns all of those queries."""
        if len(replies) < len(asked):
            raise ShardLost
        self._watch.lap("fan_out")
        added: dict[int, Round] = {}
        for shard, results in replies.items():
            for n, result in zip(asked[shard], results, strict=True):
                added.setdefault(n, {})[shard] = result
        for n, round_ in added.items():
            answers[n].append(round_)
        return list(added)
