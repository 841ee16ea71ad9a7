"""Finds documents by id, in 10 bytes of memory for each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latefleet.index.manifest import ChangesFile, SegmentRecord
from latefleet.index.reader import Index
from latefleet.index.segment import DocumentArrays, Strings, pack_strings
from latefleet.simd.target import kernel


class StoredDocument(NamedTuple):
    record: SegmentRecord | ChangesFile
    position: int
    vectors: int


class _Table:
    def __init__(self, columns: DocumentArrays) -> None:
        hashes = _hash(np.array(columns["ids"]), np.array(columns["id_offsets"]))
        order = np.argsort(hashes)
        self._hashes, self._positions = hashes[order], order.astype(np.min_scalar_type(len(order)))
        self._ids, self.offsets = Strings(columns, "ids"), columns["offsets"]

    def find(self, ids: Sequence[str], hashes: np.ndarray) -> Iterator[tuple[str, int]]:
        starts, stops = (np.searchsorted(self._hashes, hashes, side) for side in ("left", "right"))
        for at in np.flatnonzero(stops > starts).tolist():
            for position in self._positions[starts[at] : stops[at]].tolist():
                if self._ids[position] == ids[at]:
                    yield ids[at], position


def locate(index: Index, ids: Sequence[str]) -> dict[str, StoredDocument]:
    """Where each id's current document is stored. Unknown and deleted ids are left out."""
    hashes, places = hashes_of(ids), locate_in_segments(index, ids)
    for record in index.manifest.changes:
        rows = index.rows(record)
        table = index.once(record.path, "table", lambda: _Table(rows))  # noqa: B023
        for id_, position in table.find(ids, hashes):
            if rows["deleted"][position]:
                places.pop(id_, None)
            elif rows["generations"][position] > index.manifest.folded:
                places[id_] = _place(record, table, position)
    return places


def locate_in_segments(index: Index, ids: Sequence[str]) -> dict[str, StoredDocument]:
    """Like `locate`, but it ignores the write-ahead log."""
    hashes, places = hashes_of(ids), {}
    for record in index.manifest.segments:
        table = _segment_table(index, record)
        if found := list(table.find(ids, hashes)):
            is_deleted = np.isin([position for _, position in found], index.deleted(record))
            for (id_, position), deleted in zip(found, is_deleted, strict=True):
                if not deleted:
                    places[id_] = _place(record, table, position)
    return places


def _segment_table(index: Index, record: SegmentRecord) -> _Table:
    def make() -> _Table:
        names = ("ids", "id_offsets", "offsets")
        return _Table({name: index.column(record.name, name) for name in names})

    return index.once(record.group.path, "table", make)


def _place(record: SegmentRecord | ChangesFile, table: _Table, position: int) -> StoredDocument:
    start, stop = table.offsets[position : position + 2]
    return StoredDocument(record, position, int(stop - start))


def hashes_of(ids: Sequence[str]) -> np.ndarray:
    content, offsets = pack_strings([id_.encode() for id_ in ids])
    return _hash(np.array(content), offsets)


@kernel
def _hash(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """64-bit FNV-1a of each string."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for at in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for byte in content[offsets[at] : offsets[at + 1]]:
            value = (value ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        hashes[at] = value
    return hashes
