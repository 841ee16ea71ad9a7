"""Follows one document through a search, and says where it was lost and what would find it."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from coordinator.diagnostics.suggestions import Changes, Outcome, smallest_change
from coordinator.search.budgets import ShardSize
from coordinator.search.call import Call
from coordinator.search.encoding import bring_into_range
from coordinator.search.phases import Phases
from coordinator.search.traces import Stopwatch, aggregate
from latefleet.api.errors import InvalidArgument
from latefleet.api.explanations import FILTER, PROBE, PRUNE, RANK, SELECT, STAGES, Verdict
from latefleet.api.requests import CheckedQuery
from latefleet.api.settings import MAX_K, SearchSettings
from latefleet.api.specs import EVERYTHING, Candidates, Scope, SearchSpec, ignored_option_warnings
from latefleet.api.traces import whole_trace

if TYPE_CHECKING:
    from coordinator.search.root import RootSearcher


_FIRST_K = 1_000  # an exhaustive search for more hits is slower, and seldom needed


def why(
    root: "RootSearcher", query: CheckedQuery, id_: str, spec: SearchSpec, call: Call
) -> Verdict:
    if spec.fields is not None or spec.explain or spec.settings.allow_partial:
        raise InvalidArgument(
            "why returns no hits and needs every shard; leave out fields, explain and allow_partial"
        )
    if spec.offset or spec.group_by or spec.min_score is not None:
        raise InvalidArgument(
            "why follows a document through one search; leave out offset, group_by and min_score"
        )
    [vectors] = root.view.encoding.encode([query], spec.query_maxlen)
    warnings = ignored_option_warnings(spec, isinstance(query, str))
    spec, given = spec._replace(fields=()), Candidates([id_], None)
    if spec.scope.filter is not None:
        filtered = SearchSpec(SearchSettings(), spec.scope, fields=())
        warnings += root.rerank(vectors, given, filtered, call).warnings
    scored = root.rerank(vectors, given, spec._replace(scope=EVERYTHING), call).scores
    if not scored:
        raise InvalidArgument(
            f"the index has no document {id_!r:.100}; check the id, and that it was not deleted"
        )
    tracker = _Tracker(root, vectors, id_, call)
    rank = tracker.rank(spec)
    fix: Changes = {} if rank else tracker.lifted_limits(spec.scope)
    lost_at = FILTER if fix else None
    if fix:
        spec = spec._replace(scope=spec.scope._replace(**fix))
    best_rank, k = tracker.exhaustive_rank(spec), spec.settings.k
    if rank is None and best_rank is None:
        lost_at, fix = lost_at or RANK, {}  # no search finds it
    elif rank is None and best_rank is not None:
        if best_rank > k:
            lost_at, fix = lost_at or RANK, {**fix, "k": best_rank}
            spec = _changed(spec, {"k": best_rank})
        attempt = cache(lambda *changes: tracker.follow(_changed(spec, dict(changes))))
        lost_at = lost_at or attempt().lost_at
        size = ShardSize(root.view.index.documents, root.view.index.vectors)
        fix |= smallest_change(lambda changes: attempt(*changes.items()), size)
    verdict = Verdict(id_, lost_at, scored[0], rank, best_rank, fix, "", root.view.generation)
    verdict.reason = reason(verdict, k) + "".join(f" Note: {each}." for each in warnings)
    return verdict


class _Tracker:
    """Runs searches for one query, and reports what became of one document in each."""

    def __init__(self, root: "RootSearcher", vectors: np.ndarray, id_: str, call: Call) -> None:
        self._root, self._vectors, self._id, self._call = root, vectors, id_, call

    def rank(self, spec: SearchSpec) -> int | None:
        [answer] = self._root.search([self._vectors], spec, self._call)
        return next((n for n, id_ in enumerate(answer.ids, 1) if id_ == self._id), None)

    def exhaustive_rank(self, spec: SearchSpec) -> int | None:
        first, last = (SearchSettings(k, exhaustive=True) for k in (_FIRST_K, MAX_K))
        return self.rank(spec._replace(settings=first)) or self.rank(spec._replace(settings=last))

    def lifted_limits(self, scope: Scope) -> Changes:
        """The changes that remove the filter, the list of ids or both, if they exclude it."""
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
        root, watch, budgets = self._root, Stopwatch(), self._root.budgets(spec)
        query, session = bring_into_range(self._vectors)[0], root.shards.session(self._call)
        phases = Phases(session, len(root.shards.sizes), [query], spec, budgets, watch, self._id)
        is_found = self._id in phases.merge(phases.broadcast()).ids
        stages = filter(None, (reply.results.last_stage for reply in phases.replies))
        trace = whole_trace(aggregate(phases.traces[0], len(query), watch))
        return Outcome(budgets.total, None if is_found else max(stages, key=STAGES.index), trace)


def _changed(spec: SearchSpec, changes: Changes) -> SearchSpec:
    return spec._replace(settings=replace(spec.settings, **changes))


_CAUSES = {
    FILTER: "The search's filter or ids exclude it.",
    PROBE: "None of its vectors is in a cell that the query opened.",
    PRUNE: "It was a candidate, but its centroid scores were too low.",
    SELECT: "It survived the prune, but was not among the documents rescored.",
    RANK: "Its score is not among the best {k:,}.",
    None: "It is hit {rank}.",
}


def reason(verdict: Verdict, k: int) -> str:
    """The verdict in words, for the command line and the console."""
    cause = _CAUSES[verdict.lost_at].format(k=k, rank=verdict.rank)
    rank = f"{verdict.exhaustive_rank:,}" if verdict.exhaustive_rank else f"past {MAX_K:,}"
    how = "would rank" if verdict.lost_at == FILTER else "ranks"
    words = f"{cause} With a score of {verdict.score:.3f}, it {how} {rank} in an exhaustive search."
    if verdict.fix:
        changes = (
            f"no {n}" if value is None else f"{n}={value}" for n, value in verdict.fix.items()
        )
        words += f" A search with {' and '.join(changes)} finds it."
    return words
