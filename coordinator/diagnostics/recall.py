"""The cascade's recall on one query."""

from collections.abc import Iterable


def share_kept(found: Iterable[str], best: Iterable[str]) -> float:
    wanted = set(best)
    return len(wanted.intersection(found)) / len(wanted) if wanted else 1.0
