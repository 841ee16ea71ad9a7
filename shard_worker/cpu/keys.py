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
def heapify(keys: np.ndarray, size: int) -> None:
    for at in range(size // 2 - 1, -1, -1):
        _sink(keys, size, at, keys[at])


@inner
def pop(heap: np.ndarray, size: int) -> int:
    """Moves the smallest key to heap[size - 1], just past the heap that is left."""
    smallest = heap[0]
    _sink(heap, size - 1, 0, heap[size - 1])
    heap[size - 1] = smallest
    return smallest


@inner
def sort_best_first(keys: np.ndarray, count: int) -> None:
    heapify(keys, count)
    for size in range(count, 1, -1):
        pop(keys, size)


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
