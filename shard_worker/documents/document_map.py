"""Maps between the ids, numbers and rows of the documents that one shard holds."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latefleet.codec.codebook import Codebook, Compressed
from latefleet.index.derived import bitsets
from latefleet.index.derived.id_order import PackedIds
from latefleet.index.metadata.kernels import copy_bits
from shard_worker.documents.locations import NUMBER, Locations

if TYPE_CHECKING:  # the kernels import without the storage layer
    from latefleet.index.partition import DocumentRange
    from latefleet.index.reader import Index
    from latefleet.index.segment import Segment

_AT_ONCE = 2**16  # documents; each takes several temporary integers


class SegmentSlice(NamedTuple):
    """Documents start to stop of one segment."""

    segment: "Segment"
    start: int
    stop: int

    @property
    def rows(self) -> range:
        """In the segment."""
        return range(self.segment.first_row(self.start), self.segment.first_row(self.stop))

    @property
    def offsets(self) -> np.ndarray:
        """Each row's range of the segment's vectors."""
        return self.segment.row_offsets[self.rows.start : self.rows.stop + 1]

    @property
    def stored(self) -> Compressed:
        segment = self.segment
        own = slice(segment.offsets[self.start], segment.offsets[self.stop])
        return Compressed(segment.codes[own], segment.weights[own], segment.residuals[own])


class Selection(NamedTuple):
    """Some of a shard's documents, as bitsets. They are one array if each document has one row."""

    numbers: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class DocumentMap:
    """Each document has a *number*, and each of its passages a *row*, both in storage order.

    A deleted or replaced document keeps them, but is not live. Only that is held for each document.
    """

    codebook: Codebook
    slices: list[SegmentSlice]
    first_numbers: list[int]  # of each slice, and then the end
    first_rows: list[int]  # the same for rows
    live: Selection
    dead_vectors: list[int]  # of each slice

    @classmethod
    def open(cls, index: "Index", ranges: Sequence["DocumentRange"]) -> "DocumentMap":
        """Maps the segments and their deletions, without the write-ahead log."""
        slices = [SegmentSlice(index.segment(*astuple(r)), r.start, r.stop) for r in ranges]
        document_map, deleted = cls.of(index.codebook, slices), [np.zeros(0, np.int64)]
        records = {segment.name: segment for segment in index.manifest.segments}
        for (segment, start, stop), first in zip(slices, document_map.first_numbers, strict=False):
            positions = index.deleted(records[segment.name])
            low, high = np.searchsorted(positions, [start, stop])
            deleted.append(positions[low:high] + np.int64(first - start))
        return document_map.without(np.concatenate(deleted))

    @classmethod
    def of(cls, codebook: Codebook, slices: list[SegmentSlice]) -> "DocumentMap":
        numbers = list(accumulate((stop - start for _, start, stop in slices), initial=0))
        rows = list(accumulate((len(each.rows) for each in slices), initial=0))
        live = bitsets.full(numbers[-1])
        live_rows = live if rows[-1] == numbers[-1] else bitsets.full(rows[-1])
        return cls(codebook, slices, numbers, rows, Selection(live, live_rows), [0] * len(slices))

    def with_tail(self, kept: int, added: "DocumentMap") -> "DocumentMap":
        """The first `kept` slices of this map, followed by `added`."""
        first, first_row = self.first_numbers[kept], self.first_rows[kept]
        numbers = self.first_numbers[:kept] + [first + each for each in added.first_numbers]
        rows = self.first_rows[:kept] + [first_row + each for each in added.first_rows]
        mask = bitsets.as_mask(added.live.numbers, 0, added.documents)
        live = live_rows = bitsets.extended(self.live.numbers, first, mask)
        if rows[-1] != numbers[-1]:
            mask = bitsets.as_mask(added.live.rows, 0, added.rows)
            live_rows = bitsets.extended(self.live.rows, first_row, mask)
        slices = self.slices[:kept] + added.slices
        dead = self.dead_vectors[:kept] + added.dead_vectors
        return DocumentMap(self.codebook, slices, numbers, rows, Selection(live, live_rows), dead)

    def without(self, numbers: np.ndarray) -> "DocumentMap":
        """Takes distinct live documents."""
        if not len(numbers):
            return self
        dead = list(self.dead_vectors)
        for start in range(0, len(numbers), _AT_ONCE):
            for at, segment, _, positions in self._by_slice(numbers[start : start + _AT_ONCE]):
                dead[at] += int((segment.offsets[positions + 1] - segment.offsets[positions]).sum())
        return replace(self, live=self.except_for(self.live, numbers), dead_vectors=dead)

    @property
    def documents(self) -> int:
        """Like `rows` and `vectors`, it counts the deleted ones too."""
        return self.first_numbers[-1]

    @property
    def rows(self) -> int:
        return self.first_rows[-1]

    @property
    def has_passages(self) -> bool:
        return self.rows != self.documents

    @cached_property
    def vectors(self) -> int:
        return sum(len(slice_.stored.codes) for slice_ in self.slices)

    @property
    def live_vectors(self) -> int:
        return self.vectors - sum(self.dead_vectors)

    @property
    def bytes_per_vector(self) -> int:
        return self.codebook.code_dtype.itemsize + 2 + self.codebook.residual_bytes

    def find(self, ids: Sequence[str], among: np.ndarray | None = None) -> np.ndarray:
        """The numbers of those of the ids that are live, or in the bitset `among`, in order."""
        among = self.live.numbers if among is None else among
        packed, numbers = PackedIds(ids), np.full(len(ids), -1)
        for (segment, start, stop), first in zip(self.slices, self.first_numbers, strict=False):
            positions = segment.find(packed)
            [here] = ((start <= positions) & (positions < stop)).nonzero()
            if len(here):
                own = positions[here] + (first - start)
                is_among = bitsets.has(among, own)
                numbers[here[is_among]] = own[is_among]
        return numbers[numbers >= 0]

    def row_ranges(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each document's rows start and stop."""
        if not self.has_passages:
            return numbers, numbers + 1
        starts, stops = np.empty((2, len(numbers)), np.int64)
        for at, segment, places, positions in self._by_slice(numbers):
            shift, firsts = self.first_rows[at] - self.slices[at].rows.start, segment.first_rows
            starts[places] = shift + (positions if firsts is None else firsts[positions])
            stops[places] = shift + (positions + 1 if firsts is None else firsts[positions + 1])
        return starts, stops

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        """All the rows of each document in turn."""
        if not self.has_passages:
            return numbers
        starts, stops = self.row_ranges(numbers)
        counts = stops - starts
        return np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())

    def numbers_of(self, rows: np.ndarray) -> np.ndarray:
        """The document that each row belongs to."""
        return self.locations.locate(rows)[NUMBER]

    def selection(self, numbers: np.ndarray) -> Selection:
        """Takes a bitset of numbers."""
        if not self.has_passages:
            return Selection(numbers, numbers)
        rows = bitsets.empty(self.rows)
        firsts = zip(self.slices, self.first_numbers, self.first_rows, strict=False)
        for (segment, start, stop), first, first_row in firsts:
            if segment.first_rows is None:
                copy_bits(numbers, first, first + stop - start, rows, first_row)
            else:
                bitsets.spread(
                    numbers, first, segment.first_rows[start : stop + 1], rows, first_row
                )
        return Selection(numbers, rows)

    def except_for(self, within: Selection, numbers: np.ndarray) -> Selection:
        gone = self.selection(bitsets.of(numbers, self.documents))
        left = within.numbers & ~gone.numbers
        return Selection(left, within.rows & ~gone.rows if self.has_passages else left)

    def ids(self, rows: np.ndarray) -> list[str]:
        return self.locations.ids(self.locations.locate(rows))

    @cached_property
    def locations(self) -> Locations:
        return Locations(self.slices, self.first_numbers, self.first_rows)

    def _by_slice(
        self, numbers: np.ndarray
    ) -> Iterator[tuple[int, "Segment", np.ndarray, np.ndarray]]:
        """Each slice with some of the numbers, a mask of those, and their positions there."""
        owners = np.searchsorted(self.first_numbers, numbers, "right") - 1
        for at in np.bincount(owners).nonzero()[0].tolist():
            (segment, start, _), places = self.slices[at], owners == at
            yield at, segment, places, numbers[places] + (start - self.first_numbers[at])
