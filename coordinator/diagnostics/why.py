"""Follows one document through a search, and says where it was lost and what would find it."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from coordinator.diagnostics.fixes import Changes, Outcome, smallest_change
from coordinator.diagnostics.wording import reason
from coordinator.search.call import Call
from coordinator.search.norms import bring_into_range
from coordinator.search.shares import ShardSize
from coordinator.search.traces import Stopwatch, aggregate
from latefleet.api.errors import InvalidArgument
from latefleet.api.explanations import FILTER, RANK, STAGES, Verdict
from latefleet.api.requests import CheckedQuery
from latefleet.api.settings import MAX_K, SearchSettings
from latefleet.api.specs import EVERYTHING, Candidates, Scope, SearchSpec, idle_options

if TYPE_CHECKING:
    from coordinator.search.snapshot import Snapshot

_FIRST_K = 1_000  # an exhaustive search for more hits is slower, and seldom needed


def why(
    snapshot: "Snapshot", query: CheckedQuery, id_: str, spec: SearchSpec, call: Call
) -> Verdict:
    if spec.fields is not None or spec.explain or spec.settings.allow_partial:
        raise InvalidArgument(
            "why returns no hits and needs every shard; leave out fields, explain and allow_partial"
        )
    [vectors] = snapshot.view.encoding.encode([query], spec.query_maxlen)
    warnings = idle_options(spec, isinstance(query, str))
    spec, given = spec._replace(fields=()), Candidates([id_], None)
    if spec.scope.filter is not None:
        filtered = SearchSpec(SearchSettings(), spec.scope, fields=())
        warnings += snapshot.rerank(vectors, given, filtered, call).warnings
    scored = snapshot.rerank(vectors, given, spec._replace(scope=EVERYTHING), call).hits
    if not scored:
        raise InvalidArgument(
            f"the index has no document {id_!r:.100}; check the id, and that it was not deleted"
        )
    inquiry = _Inquiry(snapshot, vectors, id_, call)
    rank = inquiry.rank(spec)
    fix: Changes = {} if rank else inquiry.lifted_limits(spec.scope)
    lost_at = FILTER if fix else None
    if fix:
        spec = spec._replace(scope=spec.scope._replace(**fix))
    best_rank, k = inquiry.exhaustive_rank(spec), spec.settings.k
    if rank is None and best_rank is None:
        lost_at, fix = lost_at or RANK, {}  # no search finds it
    elif rank is None and best_rank is not None:
        if best_rank > k:
            lost_at, fix = lost_at or RANK, {**fix, "k": best_rank}
            spec = _changed(spec, {"k": best_rank})
        attempt = cache(lambda *changes: inquiry.follow(_changed(spec, dict(changes))))
        lost_at = lost_at or attempt().lost_at
        size = ShardSize(snapshot.view.index.documents, snapshot.view.index.vectors)
        fix |= smallest_change(lambda changes: attempt(*changes.items()), size)
    verdict = Verdict(
        id_, lost_at, scored[0].score, rank, best_rank, fix, "", snapshot.view.generation
    )
    verdict.reason = reason(verdict, k) + "".join(f" Note: {each}." for each in warnings)
    return verdict


class _Inquiry:
    def __init__(self, snapshot: "Snapshot", vectors: np.ndarray, id_: str, call: Call) -> None:
        self._snapshot, self._vectors, self._id, self._call = snapshot, vectors, id_, call

    def rank(self, spec: SearchSpec) -> int | None:
        [result] = self._snapshot.search([self._vectors], spec, self._call)
        return next((n for n, hit in enumerate(result.hits, 1) if hit.id == self._id), None)

    def exhaustive_rank(self, spec: SearchSpec) -> int | None:
        first, last = (SearchSettings(k, exhaustive=True) for k in (_FIRST_K, MAX_K))
        return self.rank(spec._replace(settings=first)) or self.rank(spec._replace(settings=last))

    def lifted_limits(self, scope: Scope) -> Changes:
        """None for each of the filter and the allow-list that excludes the document."""
        alone = SearchSpec(
            SearchSettings(1, exhaustive=True), Scope(scope.filter, (self._id,)), fields=()
        )
        excludes = {
            "filter": scope.filter is not None and not self.rank(alone),
            "ids": scope.ids is not None and self._id not in scope.ids,
        }
        return {name: None for name, does in excludes.items() if does}

    def follow(self, spec: SearchSpec) -> Outcome:
        """The document must be among the best k, so that a search which scores it returns it."""
        snapshot, call, watch = self._snapshot, self._call, Stopwatch()
        call.followed = self._id
        rounds, _ = snapshot.rounds([bring_into_range(self._vectors)[0]], spec, call, watch)
        call.followed = None
        [answers], [winners] = rounds.answers, rounds.winners
        stages = [r.last_stage for each in answers for r in each.values() if r.last_stage]
        is_found = any(winner[0] == self._id for winner in winners)
        trace = aggregate(answers, len(snapshot.shards.sizes), len(self._vectors), watch)
        return Outcome(rounds.settings, None if is_found else max(stages, key=STAGES.index), trace)


def _changed(spec: SearchSpec, changes: Changes) -> SearchSpec:
    return spec._replace(settings=replace(spec.settings, **changes))
