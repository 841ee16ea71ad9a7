"""Merges a document's most similar token vectors, so that an index holds fewer."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np

# Vectors merge only within a window of about this many, which keeps the cost of a document linear.
WINDOW = 1024
# A document's first vectors ([CLS] and the marker) sum it up, and rank better when left unmerged.
_UNMERGED = 2
_FEW_ROWS = 8  # with fewer pooled rows than this, the first vectors are merged too

Count = TypeVar("Count", int, np.ndarray)


def pooled_count(n: Count, factor: int) -> Count:
    """How many vectors a document of `n` is left with."""
    return -(-n // factor)


def pool_windows(n: int, factor: int) -> Iterator[tuple[int, int]]:
    """Cuts `n` vectors into runs that are clustered apart. Yields their vectors and pooled rows."""
    rows = pooled_count(n, factor)
    step = -(-rows // -(-n // WINDOW)) if n else 1
    for first in range(0, rows, step):
        size, count = min(step * factor, n - first * factor), min(step, rows - first)
        if alone := _UNMERGED if first == 0 and count >= _FEW_ROWS else 0:
            yield alone, alone
        yield size - alone, count - alone


def pool_members(vectors: np.ndarray, factor: int) -> np.ndarray:
    """int64 [tokens]: the pooled row of each vector. Rows are ordered by their first member."""
    # Imported here, because planning a build needs no numba.
    from latefleet.codec.codebook import check_unit_vectors
    from latefleet.codec.ward import cluster

    check_unit_vectors(vectors)
    members, start, row = np.empty(len(vectors), np.int64), 0, 0
    for size, count in pool_windows(len(vectors), factor):
        window = slice(start, start := start + size)
        own = cluster(vectors[window], count) if 1 < count < size else np.arange(size) % count
        members[window], row = row + own, row + count
    return members


def pool_vectors(vectors: np.ndarray, factor: int) -> np.ndarray:
    """One document's unit vectors [tokens, dim], as `pooled_count` unit vectors of that dtype."""
    from latefleet.codec.ward import unit_means

    rows = pooled_count(len(vectors), factor)
    if rows == len(vectors):
        return vectors
    return unit_means(vectors, pool_members(vectors, factor), rows).astype(vectors.dtype)
