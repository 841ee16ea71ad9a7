"""Cuts a corpus into units: consecutive documents that one task encodes or compresses."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from latefleet.codec.pooling import pooled_count
from latefleet.index.segment_writer import SegmentCutter

# A corpus gets about UNITS_WANTED units, so that workers finish together, but a unit's rows stay
# in these ranges, for text and for given vectors. The largest text unit takes a core 4 seconds.
TEXT_UNIT_ROWS = (2**9, 2**13)
GIVEN_UNIT_ROWS = (2**15, 2**19)
UNITS_WANTED = 32


@dataclass(frozen=True, slots=True)
class Unit:
    """`rows` counts the unit's vectors before pooling, and `vectors` counts them after."""

    number: int
    batch: str
    segment: int
    folder: int  # which vectors folder holds its rows; 0 for text
    first_document: int  # in its batch
    first_row: int  # in its folder
    first_vector: int  # in the corpus
    documents: int
    rows: int
    vectors: int

    @property
    def encoded_file(self) -> str:
        return f"encoded/{self.number}.npz"

    @property
    def partial_folder(self) -> str:
        """Holds the saved parts of a unit whose encoding is unfinished."""
        return f"encoded/{self.number}"

    @property
    def compressed_file(self) -> str:
        return f"compressed/{self.segment}/{self.number}.npz"


@dataclass(frozen=True, slots=True)
class Units:
    """All of a build's units. They are kept as an array, since there may be half a million."""

    batches: np.ndarray  # the batches' names
    table: np.ndarray  # int64 [units, 9]: a batch's number, then the rest of Unit's fields

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, number: int) -> Unit:
        batch, *rest = self.table[number].tolist()
        return Unit(int(number), str(self.batches[batch]), *rest)

    @property
    def vectors(self) -> np.ndarray:
        return self.table[:, -1]

    def segments(self) -> Iterator[list[Unit]]:
        units = map(self.__getitem__, range(len(self)))
        return (list(run) for _, run in groupby(units, lambda unit: unit.segment))


def vectors_in(units: Iterable[Unit]) -> int:
    return sum(unit.vectors for unit in units)


def unit_rows(total_rows: int, is_text: bool) -> int:
    least, most = TEXT_UNIT_ROWS if is_text else GIVEN_UNIT_ROWS
    return max(least, min(total_rows // UNITS_WANTED, most))


def cut_units(batches: Sequence[tuple[str, int, np.ndarray]], pool: int, is_text: bool) -> Units:
    """Takes each batch's name, folder number and document lengths.

    The cuts depend only on the corpus, so any number of workers builds the same index.
    """
    max_rows = unit_rows(sum(int(lengths.sum()) for _, _, lengths in batches), is_text)
    table, cutter = array("q"), SegmentCutter()
    row = vector = last_folder = 0
    for batch, (_, folder, lengths) in enumerate(batches):
        row, last_folder = row if folder == last_folder else 0, folder
        for document, rows in enumerate(lengths.tolist()):
            vectors = pooled_count(rows, pool)
            segment = cutter.place(vectors)
            if not document or segment != table[-8] or table[-2] + rows > max_rows:
                table.extend((batch, segment, folder, document, row, vector, 0, 0, 0))
            table[-3] += 1
            table[-2] += rows
            table[-1] += vectors
            row, vector = row + rows, vector + vectors
    names = np.array([name for name, _, _ in batches])
    return Units(names, np.frombuffer(table, np.int64).reshape(-1, 9))
