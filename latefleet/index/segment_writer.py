"""Writes an index's Zarr groups: segments, their deletions, and the codebook.

Each group is first staged, as files in a local folder, and then published to the store.
"""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.index.manifest import CODEBOOKS, DELETIONS, SEGMENTS, SegmentRecord
from latefleet.index.rows import Rows, join_offsets
from latefleet.index.segment import (
    MAX_SEGMENT_VECTORS,
    STRING_COLUMNS,
    VECTOR_COLUMNS,
    DocumentArrays,
)
from latefleet.storage.groups import ZarrGroup, publish_group, stage_group
from latefleet.storage.store import Store

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook


class SegmentCutter:
    """Assigns each document in turn a segment number, filling one segment before the next."""

    def __init__(self, max_documents: int = 2**16, max_vectors: int = MAX_SEGMENT_VECTORS) -> None:
        if not 1 <= max_documents <= 2**16:
            raise InvalidArgument(f"a segment holds 1 to 65,536 documents, not {max_documents}")
        self._max_documents, self._max_vectors = max_documents, max_vectors
        self._segment = self._documents = self._vectors = 0

    def place(self, length: int) -> int:
        is_full = self._documents == self._max_documents
        if self._documents and (is_full or self._vectors + length > self._max_vectors):
            self._segment += 1
            self._documents = self._vectors = 0
        self._documents += 1
        self._vectors += length
        return self._segment


class DocumentBatch(NamedTuple):
    """Consecutive documents, which the writer may divide between segments."""

    lengths: list[int]  # the number of vectors in each
    arrays: Callable[[int, int], DocumentArrays]  # makes the arrays of documents start to stop

    @classmethod
    def of(cls, rows: Rows, first: int, end: int) -> "DocumentBatch":
        lengths = np.diff(rows["offsets"][first : end + 1]).tolist()
        return cls(lengths, lambda start, stop: rows.run(first + start, first + stop))


@dataclass(frozen=True)
class SegmentWriter:
    store: Store
    staging: Path
    codebook: "Codebook"
    is_build: bool = False  # a build names groups by content, so that it is reproducible

    def write_segments(
        self, batches: Iterable[DocumentBatch], raw: bool, cutter: SegmentCutter
    ) -> Iterator[SegmentRecord]:
        """Holds one segment at a time. `raw` keeps the batches' uncompressed vectors."""
        for _, pieces in groupby(_cut(batches, cutter), lambda piece: piece[0]):
            parts = [batch.arrays(start, stop) for _, batch, start, stop in pieces]
            given = not self.is_build and (
                any(part["given"].any() for part in parts)
                or not any(len(part["text"]) for part in parts)
            )
            ncentroids = self.codebook.ncentroids
            staged = stage_segment(self.staging, new_name(), parts, ncentroids, raw, given)
            del parts  # before the next segment's are made
            yield replace(staged, group=self._publish(staged.group, SEGMENTS))

    def write_codebook(self) -> ZarrGroup:
        arrays = {name: [np.asarray(values)] for name, values in self.codebook.arrays().items()}
        return self._publish(stage_group(self.staging, new_name(), arrays), CODEBOOKS)

    def write_deletions(self, positions: np.ndarray) -> ZarrGroup:
        staged = stage_group(self.staging, new_name(), {"positions": [positions.astype(np.uint16)]})
        return self._publish(staged, DELETIONS)

    def _publish(self, staged: ZarrGroup, kind: str) -> ZarrGroup:
        name = None if self.is_build else staged.path
        group = publish_group(self.staging, staged, self.store, kind, name)
        shutil.rmtree(self.staging / staged.path)
        return group


def _cut(
    batches: Iterable[DocumentBatch], cutter: SegmentCutter
) -> Iterator[tuple[int, DocumentBatch, int, int]]:
    """Yields a segment's number, a batch, and the start and stop of its documents that go there."""
    for batch in batches:
        stop = 0
        for number, members in groupby(map(cutter.place, batch.lengths)):
            start, stop = stop, stop + len(list(members))
            yield number, batch, start, stop


def new_name() -> str:
    """A random name, because clean-up could be removing an older group with the same content."""
    return str(uuid.uuid4())


def stage_segment(
    staging: Path,
    name: str,
    parts: Sequence[DocumentArrays],
    ncentroids: int,
    raw: bool = False,
    given: bool = False,
) -> SegmentRecord:
    """Joins `parts` into a staged segment. Only the codes and cell lists are held in memory.

    `raw` and `given` say whether the parts have those columns, and the segment is to keep them.
    """
    from latefleet.index.postings import invert  # brings in numba, which build drivers do without

    def blocks(column: str) -> Iterator[np.ndarray]:
        return (part[column] for part in parts)

    offsets = join_offsets(blocks("offsets"))
    codes = np.concatenate(list(blocks("codes")))
    cell_offsets, cell_documents = invert(codes, offsets, ncentroids)
    arrays: dict[str, Iterable[np.ndarray]] = {
        "offsets": [offsets],
        **{each: [codes] if each == "codes" else blocks(each) for each in VECTOR_COLUMNS},
        "cell_offsets": [cell_offsets],
        "cell_documents": [cell_documents],
    }
    if given:
        arrays["given"] = blocks("given")
    for column, offsets_name in (STRING_COLUMNS | ({"raw": "raw_offsets"} if raw else {})).items():
        bounds = join_offsets(blocks(offsets_name))
        if column == "ids" or bounds[-1]:
            arrays |= {column: blocks(column), offsets_name: [bounds]}
    return SegmentRecord(len(offsets) - 1, len(codes), stage_group(staging, name, arrays))
