"""The documents that one shard holds, numbered for its kernels."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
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

    Kernels break ties by number, which is how ties go by id at every stage.
    """

    codebook: Codebook
    parts: list[Part]
    ids: list[str]  # by number
    numbers: np.ndarray  # int32 [documents], by position
    homes: np.ndarray  # int32 [documents, 2], by number: the part, and the place in its segment

    @classmethod
    def open(cls, index: "Index", ranges: Sequence["DocumentRange"]) -> "Holding":
        parts = [Part(index.segment(r.segment), r.start, r.stop) for r in ranges]
        return cls.of(index.codebook, parts)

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
        return cls(codebook, parts, sorted(ids), numbers, homes)

    @property
    def vectors(self) -> int:
        return sum(len(part.stored.codes) for part in self.parts)

    @property
    def bytes_per_vector(self) -> int:
        return self.codebook.code_dtype.itemsize + 2 + self.codebook.residual_bytes

    def number_of(self, id_: str) -> int | None:
        number = bisect_left(self.ids, id_)
        return number if number < len(self.ids) and self.ids[number] == id_ else None

    def documents(self, numbers: list[int]) -> list[Document]:
        ids, parts = self.ids, self.parts
        return [
            Document(ids[number], *parts[part].segment.content(place))
            for number, (part, place) in zip(numbers, self.homes[numbers].tolist(), strict=True)
        ]
