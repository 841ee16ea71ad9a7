"""Finds the documents, spans and stored strings of many rows at once, whatever their segments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latefleet.api.shard_results import TO_THE_END
from latefleet.simd.target import brief_kernel
from latefleet.simd.vectors import read

if TYPE_CHECKING:
    from shard_worker.documents.document_map import SegmentSlice

GIVEN, WHOLE = (-1, -1), (0, TO_THE_END)  # spans
# What `locate` finds for each row. The last two bound its document's rows in the shard.
SLICE, POSITION, NUMBER, PASSAGE, START_ROW, STOP_ROW = range(6)
# A slice's numbers, and then the addresses of its segment's arrays, or 0 for an absent one.
_FIRST_ROW, _ROW_SHIFT, _NUMBER_SHIFT, _DOCUMENTS, _FIRST_ROWS = range(5)
_IDS, _GIVEN, _PASSAGES, _PASSAGE_OFFSETS = range(5, 9)
_ID_OFFSETS, _TEXT_OFFSETS, _METADATA_OFFSETS = range(9, 12)
_ARRAYS = {"ids": np.uint8, "given": np.uint8, "passages": np.int32} | dict.fromkeys(
    ("passage_offsets", "id_offsets", "text_offsets", "metadata_offsets"), np.int64
)
_STRINGS = {"ids": _ID_OFFSETS, "text": _TEXT_OFFSETS, "metadata": _METADATA_OFFSETS}


class Locations:
    def __init__(
        self, slices: Sequence["SegmentSlice"], first_numbers: list[int], first_rows: list[int]
    ) -> None:
        self._slices, table = slices, []  # which keep the addresses valid
        for (segment, start, _), number, row in zip(
            slices, first_numbers, first_rows, strict=False
        ):
            shifts = segment.first_row(start) - row, number - start
            arrays = [_address(segment.arrays.get(name), dtype) for name, dtype in _ARRAYS.items()]
            table.append([row, *shifts, segment.documents, _address(segment.first_rows), *arrays])
        self._table = np.array(table, np.int64).reshape(-1, _METADATA_OFFSETS + 1).T.copy()
        self._bytes = {
            column: [memoryview(each.segment.arrays.get(column, b"")) for each in slices]  # type: ignore[arg-type]
            for column in _STRINGS
        }

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """int64 [6, rows]."""
        return _locate(self._table, np.ascontiguousarray(rows, np.int64))

    def stored(self, column: str, located: np.ndarray) -> list[memoryview]:
        """The documents' ids, text or metadata, which are not read until they are used."""
        own, ranges = self._bytes[column], _ranges(self._table, _STRINGS[column], located).tolist()
        return [own[at][start:stop] for at, start, stop in zip(*ranges, strict=True)]

    def ids(self, located: np.ndarray) -> list[str]:
        ranges = _ranges(self._table, _ID_OFFSETS, located)
        joined = _joined(self._table[_IDS], ranges).tobytes()
        if len(ids := joined.decode().split("\0")[:-1]) == ranges.shape[1]:
            return ids
        return [str(each, "utf-8") for each in self.stored("ids", located)]  # one holds a NUL

    def spans(self, located: np.ndarray) -> np.ndarray:
        """int32 [rows, 2]: the code points of its document's text that each row covers."""
        return _spans(self._table, located)


def _address(array: np.ndarray | None, dtype: type = np.int64) -> int:
    if array is None:
        return 0
    assert array.dtype == dtype and array.flags.c_contiguous
    return array.ctypes.data


@brief_kernel
def _locate(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    located = np.empty((6, len(rows)), np.int64)
    for at, row in enumerate(rows):
        slice_ = np.searchsorted(table[_FIRST_ROW], row, "right") - 1
        shift, firsts = table[_ROW_SHIFT, slice_], table[_FIRST_ROWS, slice_]
        position, start, stop = row + shift, row, row + 1
        if firsts:
            position, after = 0, table[_DOCUMENTS, slice_]
            while after - position > 1:
                middle = (position + after) >> 1
                is_later = read(firsts + 8 * middle, np.int64) > row + shift
                position, after = (position, middle) if is_later else (middle, after)
            start = read(firsts + 8 * position, np.int64) - shift
            stop = read(firsts + 8 * after, np.int64) - shift
        number = position + table[_NUMBER_SHIFT, slice_]
        for field, value in enumerate((slice_, position, number, row - start, start, stop)):
            located[field, at] = value
    return located


@brief_kernel
def _ranges(table: np.ndarray, column: int, located: np.ndarray) -> np.ndarray:
    """For each row: its slice, and where its bytes start and stop there."""
    ranges = np.zeros((3, located.shape[1]), np.int64)
    for at, slice_ in enumerate(located[SLICE]):
        ranges[0, at] = slice_
        if table[column, slice_]:
            own = table[column, slice_] + 8 * located[POSITION, at]
            ranges[1, at], ranges[2, at] = read(own, np.int64), read(own + 8, np.int64)
    return ranges


@brief_kernel
def _joined(addresses: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """The ranges' bytes, each followed by a NUL."""
    joined, to = np.zeros((ranges[2] - ranges[1] + 1).sum(), np.uint8), 0
    for at, slice_ in enumerate(ranges[0]):
        for byte in range(ranges[1, at], ranges[2, at]):
            joined[to] = read(addresses[slice_] + byte, np.uint8)
            to += 1
        to += 1
    return joined


@brief_kernel
def _spans(table: np.ndarray, located: np.ndarray) -> np.ndarray:
    spans = np.empty((located.shape[1], 2), np.int32)
    for at, slice_ in enumerate(located[SLICE]):
        own, position = table[:, slice_], located[POSITION, at]
        is_given = (
            read(own[_GIVEN] + position, np.uint8) != 0 if own[_GIVEN] else not own[_TEXT_OFFSETS]
        )
        spans[at, 0], spans[at, 1] = GIVEN if is_given else WHOLE
        if own[_FIRST_ROWS] and not is_given:
            first = read(own[_PASSAGE_OFFSETS] + 8 * position, np.int64)
            if first < read(own[_PASSAGE_OFFSETS] + 8 * position + 8, np.int64):
                listed = own[_PASSAGES] + 12 * (first + located[PASSAGE, at])
                spans[at, 0], spans[at, 1] = read(listed + 4, np.int32), read(listed + 8, np.int32)
    return spans
