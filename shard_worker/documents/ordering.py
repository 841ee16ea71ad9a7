"""Sorts ids without the GIL, so that a shard that loads does not stall the one that serves."""

import numpy as np

from latefleet.simd.target import inner, kernel


@kernel
def string_order(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A stable merge sort of UTF-8 strings, whose bytes order as their code points do."""
    count = len(offsets) - 1
    order, merged = np.arange(count).astype(np.int32), np.empty(count, np.int32)
    width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for at in range(start, stop):
                if left == middle or (
                    right < stop and _precedes(content, offsets, order[right], order[left])
                ):
                    merged[at] = order[right]
                    right += 1
                else:
                    merged[at] = order[left]
                    left += 1
        order, merged, width = merged, order, 2 * width
    return order


@inner
def _precedes(content: np.ndarray, offsets: np.ndarray, first: int, second: int) -> bool:
    one, other = offsets[first], offsets[second]
    length, other_length = offsets[first + 1] - one, offsets[second + 1] - other
    for at in range(min(length, other_length)):
        if content[one + at] != content[other + at]:
            return content[one + at] < content[other + at]
    return length < other_length
