"""Merges a document's most similar token vectors, so that an index holds fewer."""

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


def pool_members(vectors: np.ndarray, factor: int) -> np.ndarray:
    """int64 [tokens]: the pooled row of each vector. Rows are ordered by their first member."""
    # Imported here, because planning a build needs no numba.
    from latefleet.codec.codebook import check_unit_vectors
    from latefleet.codec.ward import cluster

    check_unit_vectors(vectors)
    rows = pooled_count(len(vectors), factor)
    members = np.arange(len(vectors)) // factor
    if rows == len(vectors):
        return members
    step = -(-rows // -(-len(vectors) // WINDOW))
    for first in range(0, rows, step):
        count = min(step, rows - first)
        alone = _UNMERGED if first == 0 and count >= _FEW_ROWS else 0
        members[:alone] = range(alone)
        if count > 1:
            window = slice(first * factor + alone, (first + step) * factor)
            members[window] = first + alone + cluster(vectors[window], count - alone)
    return members


def pool_vectors(vectors: np.ndarray, factor: int) -> np.ndarray:
    """One document's unit vectors [tokens, dim], as `pooled_count` unit vectors of that dtype."""
    from latefleet.codec.ward import unit_means

    rows = pooled_count(len(vectors), factor)
    if rows == len(vectors):
        return vectors
    return unit_means(vectors, pool_members(vectors, factor), rows).astype(vectors.dtype)
