"""Compares strings of bytes inside a kernel."""

from typing import Any

import numpy as np

from latefleet.simd.target import inner
from latefleet.simd.vectors import lowest_bit, read


@inner
def compare_bytes(left: int, left_size: int, right: int, right_size: int) -> int:
    """Compares the bytes at two addresses. The result has the sign of left minus right."""
    shared, at = min(left_size, right_size), 0
    while at + 8 <= shared:
        differing = read(left + at, np.int64) ^ read(right + at, np.int64)
        if differing:
            at += lowest_bit(differing) >> 3
            break
        at += 8
    while at < shared:
        gap: Any = np.int64(read(left + at, np.uint8)) - np.int64(read(right + at, np.uint8))
        if gap:
            return gap
        at += 1
    return left_size - right_size
