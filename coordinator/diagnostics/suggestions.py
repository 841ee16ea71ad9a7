"""The smallest change of settings with which a search finds a document."""

from collections.abc import Callable, Sequence
from math import ceil, inf
from typing import Any, NamedTuple

from coordinator.diagnostics.measures import cost
from coordinator.diagnostics.parameter_search import counts, efforts, first_enough
from coordinator.search.budgets import ShardSize
from latefleet.api.explanations import PROBE, SELECT, STAGES
from latefleet.api.results import RetrievalTrace
from latefleet.api.settings import MAX_K, SearchSettings

Changes = dict[str, Any]
Ladders = dict[str, Sequence[float]]

_STEPS = 16  # values to each doubling, so that an answer is within 5% of the smallest
_LIMITS = ("centroid_threshold", "max_vectors")
_USUAL_CELLS, _MOST_CELLS = 24, 4096


class Outcome(NamedTuple):
    settings: SearchSettings  # as they took effect
    lost_at: str | None
    trace: RetrievalTrace

    @property
    def progress(self) -> int:
        return (*STAGES, None).index(self.lost_at)


def smallest_change(attempt: Callable[[Changes], Outcome], size: ShardSize) -> Changes:
    """One setting if one will do, and the cheapest search of those that do.

    The document must be one that an exhaustive search of an index of `size` returns.
    """
    changes: Changes = {}
    climbed: Ladders = {}
    while (lost := attempt(changes)).lost_at is not None:
        ladders = _ladders(lost, size)
        climbed = ladders | climbed
        step = (
            _cheapest_step(attempt, changes, ladders, len(STAGES))
            or _cheapest_step(attempt, changes, ladders, lost.progress + 1)
            # These cut whatever the others let through, so neither kind may help alone.
            or {name: ladders[name][-1] for name in _LIMITS if name in ladders}
        )
        if not step:
            return {"exhaustive": True}
        changes |= step
    for name in [*changes] if len(changes) > 1 else ():  # each may now need less
        changes |= _cheapest_step(attempt, changes, {name: climbed[name]}, len(STAGES))
    return changes


def _cheapest_step(
    attempt: Callable[[Changes], Outcome], changes: Changes, ladders: Ladders, progress: int
) -> Changes:
    """One more change, with which the document gets that far. Empty if there is none."""
    best, least = {}, inf
    for name, values in ladders.items():

        def is_enough(value: float, name: str = name, least: float = least) -> bool:
            outcome = attempt({**changes, name: value})
            return outcome.progress >= progress or cost(outcome.trace) > least

        if (value := first_enough(values, is_enough, _STEPS)) is not None:
            outcome = attempt({**changes, name: value})
            if outcome.progress >= progress and cost(outcome.trace) < least:
                best, least = {name: value}, cost(outcome.trace)
    return best


def _ladders(lost: Outcome, size: ShardSize) -> Ladders:
    """The settings that bear on the stage and can go deeper, each with its deeper values."""
    settings, stage = lost.settings, lost.lost_at

    def above(value: int, most: int) -> list[int]:
        return counts(value + 1, most, _STEPS) if value < most else []

    ladders: Ladders = {}
    threshold, effort = settings.centroid_threshold, settings.effort or 1.0
    if stage != PROBE and threshold is not None and threshold > -1:
        hundredths = range(ceil(round(100 * threshold, 6)) - 1, -1, -1)
        ladders["centroid_threshold"] = [*(each / 100 for each in hundredths), -1.0]
    if stage == SELECT and settings.max_vectors:
        ladders["max_vectors"] = above(settings.max_vectors, size.vectors)
    ladders["effort"] = [each for each in efforts(effort, _STEPS) if each > effort]
    if stage != PROBE:
        ladders["ndocs"] = above(max(settings.ndocs or 0, settings.k), min(size.documents, MAX_K))
    if stage != SELECT:
        ladders["ncells"] = above(settings.ncells or _USUAL_CELLS, _MOST_CELLS)
    return {name: values for name, values in ladders.items() if values}
