"""A key packs a score and a row into one integer. Larger is better; ties go by row."""

import numpy as np

from latefleet.simd.target import inner

_LOW = 2**32 - 1


@inner
def make_key(score: int, row: int) -> int:
    return (np.int64(score) << 32) | (_LOW - row)  # type: ignore[return-value]


@inner
def score_of(key: int) -> int:
    return key >> 32


@inner
def row_of(key: int) -> int:
    return _LOW - (key & _LOW)


@inner
def heap_push(heap: np.ndarray, size: int, capacity: int, key: int) -> int:
    """Keeps the best `capacity` keys, the worst of them at heap[0]. Returns the new size."""
    if size < capacity:
        at = size
        while at and heap[(at - 1) >> 1] > key:
            heap[at] = heap[(at - 1) >> 1]
            at = (at - 1) >> 1
        heap[at] = key
        return size + 1
    if key > heap[0]:
        _sink(heap, size, 0, key)
    return size


@inner
def sort_best_first(keys: np.ndarray, count: int) -> None:
    for at in range(count // 2 - 1, -1, -1):
        _sink(keys, count, at, keys[at])
    for size in range(count - 1, 0, -1):
        last, keys[size] = keys[size], keys[0]
        _sink(keys, size, 0, last)


@inner
def bucket_sort(
    keys: np.ndarray, least: int, most: int, buckets: np.ndarray, out: np.ndarray
) -> None:
    """Best first, in linear time. Keys whose scores share a bucket stay in their order."""
    shift = 0
    while (most - least) >> shift >= len(buckets):
        shift += 1
    starts, end = buckets[: max(0, most - least >> shift) + 1], 0
    starts[:] = 0
    for key in keys:
        starts[np.uint64(most - score_of(key) >> shift)] += 1
    for at in range(len(starts)):
        starts[at], end = end, end + starts[at]
    for key in keys:
        bucket = np.uint64(most - score_of(key) >> shift)
        out[np.uint64(starts[bucket])] = key
        starts[bucket] += 1


@inner
def _sink(heap: np.ndarray, size: int, at: int, key: int) -> None:
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[np.uint64(min(child + 1, size - 1))] < heap[np.uint64(child)]
        if heap[np.uint64(child)] >= key:
            break
        heap[np.uint64(at)] = heap[np.uint64(child)]
        at = child
    heap[at] = key
