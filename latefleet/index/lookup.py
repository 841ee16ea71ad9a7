"""Finds a generation's current documents in storage, by id or by filter, without a shard."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from latefleet.api.filters import Filter
from latefleet.index.derived.id_order import IdOrder, PackedIds
from latefleet.index.manifest import ChangesFile, SegmentRecord
from latefleet.index.metadata.matching import MetadataIndex
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment import RAGGED, Strings

Record = SegmentRecord | ChangesFile


class StoredDocument(NamedTuple):
    record: Record
    position: int
    vectors: int


def locate(index: Index, ids: Sequence[str]) -> dict[str, StoredDocument]:
    """Where each id's current document is stored. Unknown and deleted ids are left out."""
    packed, places = PackedIds(ids), dict[str, StoredDocument]()
    for record in index.manifest.records:
        positions = _find(index, record, packed)
        if not len(found := np.flatnonzero(positions >= 0)):
            continue
        if isinstance(record, SegmentRecord):
            found = found[~_is_among(positions[found], index.deleted(record))]
        else:
            deleted, generations = (index.rows(record)[n] for n in ("deleted", "generations"))
            found = found[generations[positions[found]] > index.manifest.folded]
            for at in found.tolist():
                places.pop(ids[at], None)
            found = found[deleted[positions[found]] == 0]
        stored = _places(index, record, positions[found])
        places.update(zip([ids[at] for at in found.tolist()], stored, strict=True))
    return places


def matching(index: Index, filter_: Filter) -> dict[str, StoredDocument]:
    """The current documents that pass a filter, by id."""
    places: dict[str, StoredDocument] = {}
    for record, live in live_masks(index):
        arrays = index.arrays(record)
        metadata = index.once(record.path, "metadata", lambda: MetadataIndex(arrays))  # noqa: B023
        positions = metadata.positions(filter_, 0, len(live))
        if len(positions := positions[live[positions]]):
            ids = map(Strings(arrays, "ids").__getitem__, positions.tolist())
            places.update(zip(ids, _places(index, record, positions), strict=True))
    return places


def live_masks(index: Index) -> list[tuple[Record, np.ndarray]]:
    """Each segment, and then each file of the log, with a mask of its current documents."""
    masks: list[tuple[Record, np.ndarray]] = []
    written: set[str] = set()
    for file in reversed(index.manifest.changes):
        rows = index.rows(file)
        is_pending = rows["generations"] > index.manifest.folded
        is_latest = np.array([id_ not in written for id_ in rows.ids], bool)
        masks.append((file, is_pending & is_latest & (rows["deleted"] == 0)))
        written.update(compress(rows.ids, is_pending))
    packed = PackedIds(list(written))
    for segment in reversed(index.manifest.segments):
        live = np.ones(segment.documents, bool)
        live[index.deleted(segment)] = False
        if written:
            positions = _find(index, segment, packed)
            live[positions[positions >= 0]] = False
        masks.append((segment, live))
    return masks[::-1]


def rows_holding(
    index: Index, places: Mapping[str, StoredDocument], ragged: Collection[str] = RAGGED
) -> dict[str, tuple[Rows, int]]:
    """For each id, some rows and its position there. Of segments, only these documents are read.

    `ragged` names the offsets of the columns that are wanted.
    """
    by_file: dict[str, list[str]] = defaultdict(list)
    for id_, place in places.items():
        by_file[place.record.path].append(id_)
    held: dict[str, tuple[Rows, int]] = {}
    for ids in by_file.values():
        positions = [places[id_].position for id_ in ids]
        rows = index.some_rows(places[ids[0]].record, np.array(positions), ragged)
        held |= {id_: (rows, position) for id_, position in zip(ids, positions, strict=True)}
    return held


def _find(index: Index, record: Record, ids: PackedIds) -> np.ndarray:
    return index.once(record.path, "order", lambda: IdOrder(index.arrays(record))).find(ids)


def _is_among(positions: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    if not len(ascending):
        return np.zeros(len(positions), bool)
    # With two types, NumPy would convert the whole of the longer array.
    nearest = np.searchsorted(ascending, positions.astype(ascending.dtype))
    return ascending.take(nearest, mode="clip") == positions


def _places(index: Index, record: Record, positions: np.ndarray) -> list[StoredDocument]:
    offsets = index.arrays(record)["offsets"]
    lengths = (offsets[positions + 1] - offsets[positions]).tolist()
    return [StoredDocument(record, *each) for each in zip(positions.tolist(), lengths, strict=True)]
