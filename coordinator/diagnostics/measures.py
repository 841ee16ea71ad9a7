"""Measures of a search that, unlike its time, are the same on every run: cost and recall."""

from collections.abc import Iterable

from latefleet.api.results import RetrievalTrace


def cost(trace: RetrievalTrace) -> float:
    """The unit is one rescored vector. The weights were fitted to times on SciFact, on a CPU."""
    return trace.vectors_rescored + 160 * trace.pruned_docs_kept + 4 * trace.cells_probed


def share_kept(found: Iterable[str], best: Iterable[str]) -> float:
    wanted = set(best)
    return len(wanted.intersection(found)) / len(wanted) if wanted else 1.0
