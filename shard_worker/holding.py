"""The documents that one shard holds, numbered for its kernels."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latefleet.index.codec import Codebook, Compressed
from latefleet.results import Document

if TYPE_CHECKING:  # the kernels import without Zarr
    from latefleet.index.layout import DocumentRange
    from latefleet.index.reader import Index
    from latefleet.index.segment import Segment


class Part(NamedTuple):
    """Documents start to stop of one segment."""

    segment: "Segment"
    start: int
    stop: int

    @property
    def offsets(self) -> np.ndarray:
        return self.segment.offsets[self.start : self.stop + 1]

    @property
    def stored(self) -> Compressed:
        rows = slice(self.segment.offsets[self.start], self.segment.offsets[self.stop])
        segment = self.segment
        return Compressed(segment.codes[rows], segment.weights[rows], segment.residuals[rows])


@dataclass(frozen=True)
class Holding:
    """A document has a *position*, in storage order, and a *number*, in the order of the ids.

    Kernels break ties by number, which is how ties go by id at every stage. A document that was
    deleted or replaced keeps both, and is not live.
    """

    codebook: Codebook
    parts: list[Part]
    ids: list[str]  # by number
    numbers: np.ndarray  # int32 [documents], by position
    homes: np.ndarray  # int32 [documents, 2], by number: the part, and the place in its segment
    positions: np.ndarray  # int32 [documents], by number
    live: np.ndarray  # bool [documents], by position

    @classmethod
    def open(cls, index: "Index", ranges: Sequence["DocumentRange"]) -> "Holding":
        """As of the index's generation `folded`."""
        parts = [Part(index.segment(r.segment), r.start, r.stop) for r in ranges]
        holding, first = cls.of(index.codebook, parts), 0
        records = {segment.name: segment for segment in index.manifest.segments}
        for segment, start, stop in parts:
            deleted = index.deleted(records[segment.name]).astype(np.int64)
            holding.live[deleted[(start <= deleted) & (deleted < stop)] + first - start] = False
            first += stop - start
        return holding

    @classmethod
    def of(cls, codebook: Codebook, parts: list[Part]) -> "Holding":
        ids = [id_ for part in parts for id_ in part.segment.ids(part.start, part.stop)]
        positions = np.array(sorted(range(len(ids)), key=ids.__getitem__), np.int64)
        numbers = np.argsort(positions).astype(np.int32)
        homes = np.empty((len(ids), 2), np.int32)
        first = 0
        for at, (_, start, stop) in enumerate(parts):
            held = numbers[first : first + stop - start]
            homes[held, 0], homes[held, 1] = at, np.arange(start, stop)
            first += len(held)
        live = np.ones(len(ids), bool)
        return cls(codebook, parts, sorted(ids), numbers, homes, positions.astype(np.int32), live)

    def joined(self, added: "Holding", live: np.ndarray) -> "Holding":
        """With `added` stored after it. Only the added ids are compared."""
        places = [bisect_left(self.ids, id_) for id_ in added.ids]
        ids: list[str] = []
        for at, (start, stop) in enumerate(pairwise(chain([0], places, [len(self.ids)]))):
            ids += self.ids[start:stop]
            ids += added.ids[at : at + 1]
        positions = np.insert(self.positions, places, added.positions + len(self.ids))
        numbers = np.empty_like(positions)
        numbers[positions] = np.arange(len(ids), dtype=np.int32)
        moved = added.homes + np.array([len(self.parts), 0], np.int32)
        pairs = np.insert(self.homes.view(np.int64)[:, 0], places, moved.view(np.int64)[:, 0])
        homes, parts = pairs.view(np.int32).reshape(-1, 2), self.parts + added.parts
        return Holding(self.codebook, parts, ids, numbers, homes, positions, live)

    def without(self, ids: Iterable[str]) -> "Holding":
        if not (numbers := self.numbers_of(ids)):
            return self
        live = self.live.copy()
        live[self.positions[numbers]] = False
        return replace(self, live=live)

    @cached_property
    def vectors(self) -> int:
        """Those that are stored, live or not."""
        return sum(len(part.stored.codes) for part in self.parts)

    @cached_property
    def live_vectors(self) -> int:
        lengths = [np.diff(part.offsets) for part in self.parts]
        return int(np.concatenate([np.zeros(0, np.int64), *lengths])[self.live].sum())

    @property
    def bytes_per_vector(self) -> int:
        return self.codebook.code_dtype.itemsize + 2 + self.codebook.residual_bytes

    def number_of(self, id_: str) -> int | None:
        ids, number = self.ids, bisect_left(self.ids, id_)
        while number < len(ids) and ids[number] == id_:
            if self.live[self.positions[number]]:
                return number
            number += 1
        return None

    def numbers_of(self, ids: Iterable[str]) -> list[int]:
        """Of those that it holds."""
        return [number for number in map(self.number_of, ids) if number is not None]

    def vectors_of(self, number: int) -> np.ndarray:
        part, place = self.homes[number].tolist()
        return self.codebook.decompress(Part(self.parts[part].segment, place, place + 1).stored)

    def documents(self, numbers: list[int]) -> list[Document]:
        ids, parts = self.ids, self.parts
        return [
            Document(ids[number], *parts[part].segment.content(place))
            for number, (part, place) in zip(numbers, self.homes[numbers].tolist(), strict=True)
        ]
