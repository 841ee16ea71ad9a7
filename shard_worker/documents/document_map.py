"""Maps between the ids, ordinals, rows and addresses of the documents that one shard holds."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latefleet.codec.codebook import Codebook, Compressed
from latefleet.simd.target import inner, kernel

if TYPE_CHECKING:  # the kernels import without the storage layer
    from latefleet.index.partition import DocumentRange
    from latefleet.index.reader import Index
    from latefleet.index.segment import Segment

_DECOMPRESSED_AT_ONCE = 8192  # vectors; decompressing needs several times their size in memory


class SegmentSlice(NamedTuple):
    """Documents start to stop of one segment."""

    segment: "Segment"
    start: int
    stop: int

    @property
    def offsets(self) -> np.ndarray:
        return self.segment.offsets[self.start : self.stop + 1]

    @property
    def stored(self) -> Compressed:
        segment = self.segment
        own = slice(segment.offsets[self.start], segment.offsets[self.stop])
        return Compressed(segment.codes[own], segment.weights[own], segment.residuals[own])


def with_rows(slices: list[SegmentSlice]) -> Iterator[tuple[SegmentSlice, slice]]:
    """Each slice, and the shard's rows that it holds."""
    end = 0
    for slice_ in slices:
        yield slice_, slice(end, end := end + slice_.stop - slice_.start)


class _Chained(Sequence[str]):
    def __init__(self, first: Sequence[str], second: Sequence[str]) -> None:
        self._first, self._second, self._cut = first, second, len(first)

    def __len__(self) -> int:
        return self._cut + len(self._second)

    def __getitem__(self, at: Any) -> Any:
        return self._first[at] if at < self._cut else self._second[at - self._cut]


@dataclass(frozen=True)
class DocumentMap:
    """A document has a *row*, in storage order, and an *ordinal*, in the order of the ids.

    Kernels break ties by ordinal, so ties go by id at every stage. A deleted or replaced document
    keeps its row and ordinal, but is not live. Documents written since the shard loaded get
    ordinals after all the others, so the rescore breaks their ties by `ranks`.
    """

    codebook: Codebook
    slices: list[SegmentSlice]
    ids: Sequence[str]  # by ordinal
    ordinals: np.ndarray  # int32 [documents], by row
    addresses: np.ndarray  # int32 [documents, 2], by ordinal: slice, and index in the segment
    rows: np.ndarray  # int32 [documents], by ordinal
    live: np.ndarray  # bool [documents], by row
    sorted_runs: tuple[Sequence[str], ...]  # `ids` in sorted runs: loaded, then written since
    ranks: np.ndarray  # int64: the rank of each id of the second run among all ids

    @classmethod
    def open(cls, index: "Index", ranges: Sequence["DocumentRange"]) -> "DocumentMap":
        """Maps the segments and their deletions, without the write-ahead log."""
        slices = [SegmentSlice(index.segment(r.segment), r.start, r.stop) for r in ranges]
        document_map = cls.of(index.codebook, slices)
        records = {segment.name: segment for segment in index.manifest.segments}
        for (segment, start, stop), rows in with_rows(slices):
            deleted = index.deleted(records[segment.name]).astype(np.int64)
            document_map.live[rows][deleted[(start <= deleted) & (deleted < stop)] - start] = False
        return document_map

    @classmethod
    def of(cls, codebook: Codebook, slices: list[SegmentSlice]) -> "DocumentMap":
        ids = [id_ for slice_ in slices for id_ in slice_.segment.ids(slice_.start, slice_.stop)]
        rows = _id_order(slices)
        ordinals = np.empty_like(rows)
        ordinals[rows] = np.arange(len(ids), dtype=np.int32)
        addresses = np.empty((len(ids), 2), np.int32)
        for at, ((_, start, stop), own) in enumerate(with_rows(slices)):
            addresses[ordinals[own], 0], addresses[ordinals[own], 1] = at, np.arange(start, stop)
        ordered, live = [ids[at] for at in rows.data], np.ones(len(ids), bool)
        ranks = np.zeros(0, np.int64)
        return cls(codebook, slices, ordered, ordinals, addresses, rows, live, (ordered,), ranks)

    def joined(self, added: "DocumentMap", live: np.ndarray) -> "DocumentMap":
        """This map followed by `added`, in both rows and ordinals."""
        first = np.int32(len(self.ids))
        shift = np.array([len(self.slices), 0], np.int32)
        insertions = np.array([bisect_left(self.ids, id_) for id_ in added.ids], np.int64)
        return DocumentMap(
            self.codebook,
            self.slices + added.slices,
            _Chained(self.ids, added.ids),
            np.concatenate([self.ordinals, added.ordinals + first]),
            np.concatenate([self.addresses, added.addresses + shift]),
            np.concatenate([self.rows, added.rows + first]),
            live,
            (self.ids, added.ids),
            insertions + np.arange(len(insertions)),
        )

    def without(self, ids: Iterable[str]) -> "DocumentMap":
        if not (ordinals := self.ordinals_of(ids)):
            return self
        live = self.live.copy()
        live[self.rows[ordinals]] = False
        return replace(self, live=live)

    @cached_property
    def vectors(self) -> int:
        """The number of stored vectors, including those of deleted documents."""
        return sum(len(slice_.stored.codes) for slice_ in self.slices)

    @cached_property
    def live_vectors(self) -> int:
        vectors = self.vectors
        for slice_, rows in with_rows(self.slices):
            dead = np.flatnonzero(~self.live[rows])
            vectors -= int((slice_.offsets[dead + 1] - slice_.offsets[dead]).sum())
        return vectors

    @property
    def bytes_per_vector(self) -> int:
        return self.codebook.code_dtype.itemsize + 2 + self.codebook.residual_bytes

    def ordinal_of(self, id_: str) -> int | None:
        first = 0
        for ids in self.sorted_runs:
            at = bisect_left(ids, id_)
            while at < len(ids) and ids[at] == id_:
                if self.live[self.rows[first + at]]:
                    return first + at
                at += 1
            first += len(ids)
        return None

    def ordinals_of(self, ids: Iterable[str]) -> list[int]:
        """Skips the ids that are not live in this shard."""
        return [ordinal for ordinal in map(self.ordinal_of, ids) if ordinal is not None]

    def vectors_of(self, ordinal: int) -> np.ndarray:
        slice_, segment_row = self.addresses[ordinal].tolist()
        stored = SegmentSlice(self.slices[slice_].segment, segment_row, segment_row + 1).stored
        vectors = np.empty((len(stored.codes), self.codebook.dim), np.float32)
        for start in range(0, len(vectors), _DECOMPRESSED_AT_ONCE):
            run = slice(start, start + _DECOMPRESSED_AT_ONCE)
            vectors[run] = self.codebook.decompress(Compressed(*(each[run] for each in stored)))
        return vectors


def _id_order(slices: list[SegmentSlice]) -> np.ndarray:
    contents, lengths = [np.zeros(0, np.uint8)], [np.zeros(1, np.int64)]
    for segment, start, stop in slices:
        bounds = segment.arrays["id_offsets"][start : stop + 1]
        contents.append(segment.arrays["ids"][bounds[0] : bounds[-1]])
        lengths.append(np.diff(bounds))
    return string_order(np.concatenate(contents), np.concatenate(lengths).cumsum())


@kernel
def string_order(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A stable argsort of UTF-8 strings. It frees the GIL, so loading does not stall searches."""
    count = len(offsets) - 1
    order, merged = np.arange(count).astype(np.int32), np.empty(count, np.int32)
    width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for at in range(start, stop):
                if left == middle or (
                    right < stop and _precedes(content, offsets, order[right], order[left])
                ):
                    merged[at] = order[right]
                    right += 1
                else:
                    merged[at] = order[left]
                    left += 1
        order, merged, width = merged, order, 2 * width
    return order


@inner
def _precedes(content: np.ndarray, offsets: np.ndarray, first: int, second: int) -> bool:
    one, other = offsets[first], offsets[second]
    length, other_length = offsets[first + 1] - one, offsets[second + 1] - other
    for at in range(min(length, other_length)):
        if content[one + at] != content[other + at]:
            return content[one + at] < content[other + at]
    return length < other_length
