"""Orders equal scores by id. Ids are read only for a tie that matters, which is rare."""

import numpy as np

from latefleet.simd.strings import compare_bytes
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import read
from shard_worker.cpu.keys import make_key, row_of, score_of
from shard_worker.cpu.scratch import Candidates, Pruning
from shard_worker.cpu.tables import (
    DOCUMENTS,
    FIRST_ROWS,
    ID_OFFSETS,
    IDS,
    LENGTH,
    SHIFT,
    Documents,
    pointers_of,
    slice_of,
)


@inner
def order_ties(documents: Documents, keys: np.ndarray, count: int, wanted: int) -> None:
    """Takes keys[:count], best first. Puts the first `wanted` in their final order."""
    start = 0
    while start < min(count, wanted):
        stop = start + 1
        while stop < count and score_of(keys[stop]) == score_of(keys[start]):
            stop += 1
        if stop > start + 1:
            _first_by_id(documents.slices, keys[start:stop], min(stop, wanted) - start)
        start = stop


@kernel
def prefer_first_copies(
    documents: Documents,
    candidates: Candidates,
    found: int,
    keys: np.ndarray,
    first: int,
    work: Pruning,
) -> None:
    """Replaces the tied keys[first:] with the first by id among them and their copies.

    Copies score alike at every stage, so otherwise their place in storage would decide.
    """
    tied, spare, is_chosen = keys[first:], work.queue, work.is_queued
    row, rough, count = row_of(tied[len(tied) // 2]), 0, len(tied)
    original = pointers_of(documents, row)
    for at in range(found):
        rough += candidates.rough[at] * (candidates.rows[at] == row)
    for key in keys:
        is_chosen[row_of(key)] = True
    for at, key in enumerate(tied):
        spare[at] = key
    for at, other in enumerate(candidates.rows[:found]):
        is_like = candidates.rough[at] == rough and not is_chosen[other]
        if is_like and _is_copy(documents, other, original):
            spare[count] = make_key(score_of(tied[0]), other)
            count += 1
    for key in keys:
        is_chosen[row_of(key)] = False
    _first_by_id(documents.slices, spare[:count], len(tied))
    for at in range(len(tied)):
        tied[at] = spare[at]


@inner
def _is_copy(documents: Documents, row: int, original: tuple[int, int, int, int]) -> bool:
    """Whether the codes, weights and residuals are the same."""
    other = pointers_of(documents, row)
    if other[LENGTH] != original[LENGTH]:
        return False
    for column, width in enumerate((documents.code_bytes, 2, documents.residual_bytes)):
        size = width * other[LENGTH]
        if compare_bytes(other[column], size, original[column], size):
            return False
    return True


@kernel
def _first_by_id(slices: np.ndarray, keys: np.ndarray, wanted: int) -> None:
    """Sorts the first `wanted` by id to the front, through a heap with the last of them on top."""
    for at in range(wanted // 2 - 1, -1, -1):
        _sink(slices, keys, wanted, at, keys[at])
    for key in keys[wanted:]:
        if _precedes(slices, key, keys[0]):
            _sink(slices, keys, wanted, 0, key)
    for size in range(wanted - 1, 0, -1):
        key, keys[size] = keys[size], keys[0]
        _sink(slices, keys, size, 0, key)


@kernel
def _sink(slices: np.ndarray, heap: np.ndarray, size: int, at: int, key: int) -> None:
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and _precedes(slices, heap[child], heap[child + 1])
        if _precedes(slices, heap[child], key):
            break
        heap[at] = heap[child]
        at = child
    heap[at] = key


@kernel
def _precedes(slices: np.ndarray, key: int, other: int) -> bool:
    """Of one document's passages, the earlier comes first."""
    address, length = _id_of(slices, row_of(key))
    other_address, other_length = _id_of(slices, row_of(other))
    sign = compare_bytes(address, length, other_address, other_length)
    return sign < 0 if sign else key > other


@inner
def _id_of(slices: np.ndarray, row: int) -> tuple[int, int]:
    """The address and length of the id of the row's document."""
    own = slices[slice_of(slices, row)]
    position = segment_row = row + own[SHIFT]
    if own[FIRST_ROWS]:
        position, end = 0, own[DOCUMENTS]
        while end - position > 1:
            middle = (position + end) // 2
            is_later = read(own[FIRST_ROWS] + 8 * middle, np.int64) > segment_row
            position, end = (position, middle) if is_later else (middle, end)
    start = read(own[ID_OFFSETS] + 8 * position, np.int64)
    return own[IDS] + start, read(own[ID_OFFSETS] + 8 * position + 8, np.int64) - start
