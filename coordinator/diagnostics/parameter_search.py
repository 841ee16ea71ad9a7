"""Finds the shallowest value of a setting that is deep enough, in few tries."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import ceil, log2
from typing import TypeVar

from latefleet.api.settings import MAX_EFFORT

Value = TypeVar("Value")


def counts(low: int, high: int, steps: int) -> list[int]:
    """From `low` to `high`, with `steps` values to each doubling."""
    powers = range(ceil(steps * log2(max(1, high / low))) + 1)
    return sorted({min(max(low, high), round(low * 2 ** (power / steps))) for power in powers})


def efforts(low: float, steps: int) -> list[float]:
    """Efforts from `low` up, spaced as `counts` are, and rounded to two digits."""
    thousandths = counts(ceil(1000 * low), int(1000 * MAX_EFFORT), steps)
    return sorted({float(f"{count / 1000:.2g}") for count in thousandths})


def first_enough(
    values: Sequence[Value], is_enough: Callable[[Value], bool], stride: int
) -> Value | None:
    """Steps up by `stride` before it bisects, since deep tries cost far more than shallow ones."""
    low = 0
    while low < len(values):
        high = min(low + stride, len(values)) - 1
        if is_enough(values[high]):
            return values[bisect_left(values, True, low, high, key=is_enough)]
        low = high + 1
    return None
