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
Options = dict[str, Sequence[float]]  # by setting: the values to try, from shallow to deep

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
    """Changes one setting if that is enough, and chooses the cheapest search that works.

    The document must be one that an exhaustive search of an index of `size` returns.
    """
    changes: Changes = {}
    offered: Options = {}
    while (lost := attempt(changes)).lost_at is not None:
        options = _deeper_values(lost, size)
        offered = options | offered
        step = (
            _cheapest_step(attempt, changes, options, len(STAGES))
            or _cheapest_step(attempt, changes, options, lost.progress + 1)
            # These limits can undo any change of depth, so both may have to change together.
            or {name: options[name][-1] for name in _LIMITS if name in options}
        )
        if not step:
            return {"exhaustive": True}
        changes |= step
    for name in [*changes] if len(changes) > 1 else ():  # each may now need less
        changes |= _cheapest_step(attempt, changes, {name: offered[name]}, len(STAGES))
    return changes


def _cheapest_step(
    attempt: Callable[[Changes], Outcome], changes: Changes, options: Options, progress: int
) -> Changes:
    """One more change, with which the document gets that far. Empty if there is none."""
    best, least = {}, inf
    for name, values in options.items():

        def is_enough(value: float, name: str = name, least: float = least) -> bool:
            outcome = attempt({**changes, name: value})
            return outcome.progress >= progress or cost(outcome.trace) > least

        if (value := first_enough(values, is_enough, _STEPS)) is not None:
            outcome = attempt({**changes, name: value})
            if outcome.progress >= progress and cost(outcome.trace) < least:
                best, least = {name: value}, cost(outcome.trace)
    return best


def _deeper_values(lost: Outcome, size: ShardSize) -> Options:
    """The settings that bear on the stage and can go deeper, each with its deeper values."""
    settings, stage = lost.settings, lost.lost_at

    def above(value: int, most: int) -> list[int]:
        return counts(value + 1, most, _STEPS) if value < most else []

    options: Options = {}
    threshold, effort = settings.centroid_threshold, settings.effort or 1.0
    if stage != PROBE and threshold is not None and threshold > -1:
        hundredths = range(ceil(round(100 * threshold, 6)) - 1, -1, -1)
        options["centroid_threshold"] = [*(each / 100 for each in hundredths), -1.0]
    if stage == SELECT and settings.max_vectors:
        options["max_vectors"] = above(settings.max_vectors, size.vectors)
    options["effort"] = [each for each in efforts(effort, _STEPS) if each > effort]
    if stage != PROBE:
        options["ndocs"] = above(max(settings.ndocs or 0, settings.k), min(size.documents, MAX_K))
    if stage != SELECT:
        options["ncells"] = above(settings.ncells or _USUAL_CELLS, _MOST_CELLS)
    return {name: values for name, values in options.items() if values}
