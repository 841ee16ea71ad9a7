"""Writes an index's Zarr groups: segments, their deletions, and the codebook.

Each group is first staged, as files in a local folder, and then published to the store.
"""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latefleet.api.errors import InvalidArgument
from latefleet.index.derived.passage_rows import passage_rows
from latefleet.index.manifest import CODEBOOKS, DELETIONS, SEGMENTS, SegmentRecord
from latefleet.index.rows import Rows
from latefleet.index.segment import (
    MAX_SEGMENT_DOCUMENTS,
    MAX_SEGMENT_VECTORS,
    RAGGED,
    DocumentArrays,
)
from latefleet.storage.groups import GroupStager, ZarrGroup, publish_group, stage_group
from latefleet.storage.store import Store

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook

_BATCH_DOCUMENTS, _BATCH_VECTORS = 2**14, 2**19  # copied at once from another segment
FEW_DOCUMENTS = 2**13  # a reader sorts and indexes this many in a few milliseconds


class SegmentCutter:
    """Assigns each document in turn a segment number, filling one segment before the next."""

    def __init__(
        self, max_documents: int = MAX_SEGMENT_DOCUMENTS, max_vectors: int = MAX_SEGMENT_VECTORS
    ) -> None:
        if not 1 <= max_documents <= MAX_SEGMENT_DOCUMENTS:
            raise InvalidArgument(
                f"a segment holds 1 to {MAX_SEGMENT_DOCUMENTS:,} documents, not {max_documents}"
            )
        self._max_documents, self._max_vectors = max_documents, max_vectors
        self._segment = self._documents = self._vectors = 0

    def cut(self, lengths: ArrayLike) -> Iterator[tuple[int, int, int]]:
        """Takes the next documents. Yields each segment's number, start and stop among them."""
        ends = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
        start = 0
        while start < len(ends) - 1:
            room = self._max_vectors - self._vectors
            fitting = int(ends.searchsorted(ends[start] + room, "right")) - 1
            stop = min(fitting, start + self._max_documents - self._documents)
            if stop <= start and self._documents:
                self._segment += 1
                self._documents = self._vectors = 0
                continue
            stop = max(stop, start + 1)
            self._documents += stop - start
            self._vectors += int(ends[stop] - ends[start])
            yield self._segment, start, stop
            start = stop


class DocumentBatch(NamedTuple):
    """Consecutive documents, which the writer may divide between segments."""

    lengths: list[int]  # the number of vectors in each
    arrays: Callable[[int, int], DocumentArrays]  # makes the arrays of documents start to stop

    @classmethod
    def of(cls, rows: Rows, first: int, end: int) -> "DocumentBatch":
        lengths = np.diff(rows["offsets"][first : end + 1]).tolist()
        return cls(lengths, lambda start, stop: rows.run(first + start, first + stop))

    @classmethod
    def chosen(cls, rows: Rows, mask: np.ndarray) -> Iterator["DocumentBatch"]:
        """The documents that a bool array marks, in batches of bounded size."""
        offsets, start = rows["offsets"], 0
        while start < rows.count:
            stop = int(np.searchsorted(offsets, offsets[start] + _BATCH_VECTORS))
            stop = min(stop, start + _BATCH_DOCUMENTS, rows.count)
            if mask[start:stop].all():
                yield cls.of(rows, start, stop)
            else:
                taken = rows.at(start + np.flatnonzero(mask[start:stop]))
                yield cls.of(taken, 0, taken.count)
            start = stop


@dataclass(frozen=True)
class SegmentWriter:
    store: Store
    staging: Path
    codebook: "Codebook"
    is_build: bool = False  # a build names groups by content, so that it is reproducible

    def write_segments(
        self, batches: Iterable[DocumentBatch], raw: bool, cutter: SegmentCutter
    ) -> Iterator[SegmentRecord]:
        """Holds one batch at a time. `raw` keeps the batches' uncompressed vectors."""
        ncentroids, given = self.codebook.ncentroids, not self.is_build
        cuts = ((batch, *cut) for batch in batches for cut in cutter.cut(batch.lengths))
        for _, pieces in groupby(cuts, lambda piece: piece[1]):
            parts = (batch.arrays(start, stop) for batch, _, start, stop in pieces)
            staged = stage_segment(self.staging, new_name(), parts, ncentroids, raw, given, True)
            yield replace(staged, group=self._publish(staged.group, SEGMENTS))

    def write_codebook(self) -> ZarrGroup:
        arrays = {name: [np.asarray(values)] for name, values in self.codebook.arrays().items()}
        return self._publish(stage_group(self.staging, new_name(), arrays), CODEBOOKS)

    def write_deletions(self, positions: np.ndarray) -> ZarrGroup:
        dtype = np.uint16 if positions.max(initial=0) < 2**16 else np.uint32
        staged = stage_group(self.staging, new_name(), {"positions": [positions.astype(dtype)]})
        return self._publish(staged, DELETIONS)

    def _publish(self, staged: ZarrGroup, kind: str) -> ZarrGroup:
        name = None if self.is_build else staged.path
        group = publish_group(self.staging, staged, self.store, kind, name)
        shutil.rmtree(self.staging / staged.path)
        return group


def new_name() -> str:
    """A random name, because clean-up could be removing an older group with the same content."""
    return str(uuid.uuid4())


def stage_segment(
    staging: Path,
    name: str,
    parts: Iterable[DocumentArrays],
    ncentroids: int,
    raw: bool = False,
    given: bool = False,
    passages: bool = False,
) -> SegmentRecord:
    """Joins `parts` into a staged segment, in one pass. Only derived arrays are held in memory.

    `raw`, `given` and `passages` say whether the parts have those columns, to be kept.
    """
    group, kept = GroupStager(staging, name), {"raw_offsets": raw, "passage_offsets": passages}
    ends = {offsets: 0 for offsets in RAGGED if kept.get(offsets, True)}
    for offsets in ends:
        group.append(offsets, np.zeros(1, np.int64))
    for part in parts:
        for offsets, end in ends.items():
            bounds = part[offsets]
            group.append(offsets, bounds[1:] + np.int64(end - bounds[0]))
            ends[offsets] += int(bounds[-1] - bounds[0])
            for column in RAGGED[offsets]:
                group.append(column, part[column])
        if given:
            group.append("given", part["given"])
    if given and ends["text_offsets"] and not group["given"].any():
        group.drop("given")
    arrays = {}
    for offsets, end in ends.items():
        for column in (offsets, *RAGGED[offsets]):
            if end or offsets in ("offsets", "id_offsets"):
                arrays[column] = group[column]
            else:
                group.drop(column)
    for column, values in _derived(arrays, ncentroids, staging):
        group.append(column, values)
    return SegmentRecord(len(arrays["offsets"]) - 1, ends["offsets"], group.finish())


def _derived(
    arrays: dict[str, np.ndarray], ncentroids: int, scratch: Path
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields those that a reader could not make as cheaply itself."""
    # These bring in numba, which build drivers do without.
    from latefleet.index.derived.id_order import sort_ids
    from latefleet.index.derived.postings import RowRange, invert, is_worth_storing
    from latefleet.index.metadata.indexing import index_metadata

    rows = passage_rows(arrays)
    if is_worth_storing(len(arrays["codes"]), ncentroids):
        whole = RowRange(arrays["codes"], rows.get("row_offsets", arrays["offsets"]), 0)
        yield from zip(("cell_offsets", "cell_documents"), invert([whole], ncentroids), strict=True)
    is_large = len(arrays["offsets"]) - 1 > FEW_DOCUMENTS
    if is_large or "passages" in arrays:
        yield from rows.items()
    if is_large:
        yield "id_order", sort_ids(arrays["ids"], arrays["id_offsets"])
        if "metadata" in arrays:
            yield from index_metadata(arrays, scratch).items()
