"""Cell lists: for each centroid, the rows that have a vector there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latefleet.simd.target import kernel

_MIN_VECTORS_PER_CELL = 16


class CellLists(NamedTuple):
    offsets: np.ndarray  # uint32 [ncentroids + 1], into entries
    entries: np.ndarray  # uint16 or uint32: rows, ascending in each cell


class RowRange(NamedTuple):
    """Consecutive rows, and the number that the lists give to the first."""

    codes: np.ndarray
    offsets: np.ndarray  # int64 [rows + 1], into codes
    first: int


def is_worth_storing(vectors: int, ncentroids: int) -> bool:
    """Shorter lists cost more to find than to read, so a shard merges them into one set."""
    return vectors >= _MIN_VECTORS_PER_CELL * ncentroids


def invert(ranges: Sequence[RowRange], ncentroids: int) -> CellLists:
    """`ranges` are in the order of their rows."""
    assert sum(int(each.offsets[-1] - each.offsets[0]) for each in ranges) < 2**32
    ranges = [RowRange(_frozen(codes), _frozen(offsets), first) for codes, offsets, first in ranges]
    # A cell's last row lies beside its cursor, so that a vector costs one cache miss.
    cells = np.zeros((ncentroids, 2), np.uint32)
    for each in ranges:
        _list_rows(*each, cells, np.zeros(0, np.uint32))
    offsets = np.cumulative_sum(cells[:, 0], dtype=np.uint32, include_initial=True)
    cells[:, 0], cells[:, 1] = offsets[:-1], 0
    entries = np.empty(offsets[-1], np.uint32)
    for each in ranges:
        _list_rows(*each, cells, entries)
    rows = max((each.first + len(each.offsets) - 1 for each in ranges), default=0)
    return CellLists(offsets, entries.astype(np.uint16) if rows <= 2**16 else entries)


def _frozen(array: np.ndarray) -> np.ndarray:
    """numba would compile a kernel again for an array that can be written."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@kernel
def _list_rows(
    codes: np.ndarray, offsets: np.ndarray, first: int, cells: np.ndarray, entries: np.ndarray
) -> None:
    """Advances a cell's cursor for each of its rows, and writes them unless `entries` is empty."""
    for row in range(len(offsets) - 1):
        for code in codes[offsets[row] : offsets[row + 1]]:
            assert code < len(cells)
            if cells[code, 1] != first + row + 1:
                cells[code, 1] = first + row + 1
                if len(entries):
                    entries[cells[code, 0]] = first + row
                cells[code, 0] += 1
