"""Finds the documents, spans and stored strings of many rows at once, whatever their segments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latefleet.api.shard_results import TO_THE_END
from latefleet.simd.target import brief_kernel, inner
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


class Stored(NamedTuple):
    """For each row. A document's bytes are not read until they are used."""

    texts: list[memoryview]
    metadata: list[memoryview]
    sizes: np.ndarray  # int64: of both together
    spans: np.ndarray  # int32 [rows, 2]: the code points of its document's text that it covers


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
        self._text, self._metadata = (
            [memoryview(each.segment.arrays.get(column, b"")) for each in slices]  # type: ignore[arg-type]
            for column in ("text", "metadata")
        )

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """int64 [6, rows]."""
        return _locate(self._table, np.ascontiguousarray(rows, np.int64))

    def ids(self, located: np.ndarray) -> list[str]:
        joined, ends = _joined_ids(self._table, located)
        if len(ids := joined.tobytes().decode().split("\0")[:-1]) == len(ends):
            return ids
        return [
            each[:-1].tobytes().decode() for each in np.split(joined, ends[:-1])
        ]  # one holds a NUL

    def stored(self, located: np.ndarray, has_text: bool, has_metadata: bool) -> Stored:
        ranges, sizes, spans = _stored(self._table, located, has_text, has_metadata)
        rows, text, metadata = ranges.tolist(), self._text, self._metadata
        texts = [text[at][start:stop] for at, start, stop, _, _ in rows]
        return Stored(
            texts, [metadata[at][start:stop] for at, _, _, start, stop in rows], sizes, spans
        )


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
def _joined_ids(table: np.ndarray, located: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids' bytes, each followed by a NUL, and where each ends."""
    ends, to = np.empty(located.shape[1], np.int64), 0
    for at, slice_ in enumerate(located[SLICE]):
        start, stop = _range(table[_ID_OFFSETS, slice_], located[POSITION, at])
        ends[at] = to = to + stop - start + 1
    joined, to = np.zeros(to, np.uint8), 0
    for at, slice_ in enumerate(located[SLICE]):
        start, stop = _range(table[_ID_OFFSETS, slice_], located[POSITION, at])
        for byte in range(stop - start):
            joined[to + byte] = read(table[_IDS, slice_] + start + byte, np.uint8)
        to = ends[at]
    return joined, ends


@brief_kernel
def _stored(
    table: np.ndarray, located: np.ndarray, has_text: bool, has_metadata: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: its slice and the ranges of its text and metadata, their size, and its span."""
    rows = located.shape[1]
    ranges, sizes = np.empty((rows, 5), np.int64), np.empty(rows, np.int64)
    spans = np.empty((rows, 2), np.int32)
    for at, slice_ in enumerate(located[SLICE]):
        own, position = table[:, slice_], located[POSITION, at]
        text = _range(own[_TEXT_OFFSETS] * has_text, position)
        metadata = _range(own[_METADATA_OFFSETS] * has_metadata, position)
        for field, value in enumerate((slice_, *text, *metadata)):
            ranges[at, field] = value
        sizes[at] = text[1] - text[0] + metadata[1] - metadata[0]
        spans[at, 0], spans[at, 1] = _span(own, position, located[PASSAGE, at])
    return ranges, sizes, spans


@inner
def _range(offsets: int, position: int) -> tuple[int, int]:
    """Empty if the address of the offsets is 0."""
    if not offsets:
        return 0, 0
    return read(offsets + 8 * position, np.int64), read(offsets + 8 * position + 8, np.int64)


@inner
def _span(own: np.ndarray, position: int, passage: int) -> tuple[int, int]:
    if read(own[_GIVEN] + position, np.uint8) != 0 if own[_GIVEN] else not own[_TEXT_OFFSETS]:
        return GIVEN
    first, stop = _range(own[_PASSAGE_OFFSETS] if own[_FIRST_ROWS] else 0, position)
    if first == stop:
        return WHOLE
    listed = own[_PASSAGES] + 12 * (first + passage)
    return np.int64(read(listed + 4, np.int32)), np.int64(read(listed + 8, np.int32))  # type: ignore[return-value]
