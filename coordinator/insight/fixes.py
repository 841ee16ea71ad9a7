"""The smallest change of settings with which a search finds a document."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil, inf
from typing import Any, NamedTuple

from coordinator.insight.cost import cost
from coordinator.insight.ladders import counts, efforts, first_enough
from latefleet.explanations import PROBE, PRUNE, SELECT, STAGES
from latefleet.results import RetrievalTrace
from latefleet.settings import MAX_K, SearchSettings

Changes = dict[str, Any]

_STEPS = 16  # values to each doubling, so that an answer is within 5% of the smallest
_USUAL_CELLS, _MOST_CELLS = 24, 4096


class Outcome(NamedTuple):
    settings: SearchSettings  # as they took effect
    lost_at: str | None
    trace: RetrievalTrace

    @property
    def progress(self) -> int:
        return (*STAGES, None).index(self.lost_at)


def smallest_change(attempt: Callable[[Changes], Outcome], documents: int) -> Changes:
    """One setting if one will do, and the cheapest search of those that do.

    The document must be one that an exhaustive search returns.
    """
    changes: Changes = {}
    while (lost := attempt(changes)).lost_at is not None:
        ladders = list(_ladders(lost, documents))
        for progress in (len(STAGES), lost.progress + 1):
            if step := _cheapest_step(attempt, changes, ladders, progress):
                changes = step
                break
        else:
            return {"exhaustive": True}
    return changes


def _cheapest_step(
    attempt: Callable[[Changes], Outcome],
    changes: Changes,
    ladders: list[tuple[str, Sequence[float]]],
    progress: int,
) -> Changes | None:
    best, least = None, inf
    for name, values in ladders:

        def is_enough(value: float, name: str = name, least: float = least) -> bool:
            outcome = attempt({**changes, name: value})
            return outcome.progress >= progress or cost(outcome.trace) > least

        if (value := first_enough(values, is_enough, _STEPS)) is not None:
            outcome = attempt({**changes, name: value})
            if outcome.progress >= progress and cost(outcome.trace) < least:
                best, least = {**changes, name: value}, cost(outcome.trace)
    return best


def _ladders(lost: Outcome, documents: int) -> Iterator[tuple[str, Sequence[float]]]:
    """The settings that bear on the stage, each with its deeper values."""
    settings, stage, trace = lost.settings, lost.lost_at, lost.trace
    if stage != PROBE and (threshold := settings.centroid_threshold) is not None:
        lower = range(ceil(round(100 * threshold, 6)) - 1, -1, -1)
        yield "centroid_threshold", [*(each / 100 for each in lower), -1.0]
    if stage == SELECT and trace.budget_reached:
        budget = settings.max_vectors or trace.vectors_rescored
        yield "max_vectors", counts(budget + 1, 1024 * max(budget, trace.vectors_rescored), _STEPS)
    effort = settings.effort or 1.0
    yield "effort", [each for each in efforts(effort, _STEPS) if each > effort]
    if stage in (PRUNE, SELECT):
        yield (
            "ndocs",
            counts(max(settings.ndocs or 0, settings.k) + 1, min(documents, MAX_K), _STEPS),
        )
    if stage in (PROBE, PRUNE) and (ncells := settings.ncells or _USUAL_CELLS) < _MOST_CELLS:
        yield "ncells", counts(ncells + 1, _MOST_CELLS, _STEPS)
