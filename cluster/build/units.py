"""Cuts a corpus into units: consecutive documents that are encoded or compressed together."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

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
    part: int  # the vectors folder, or the part of a stream, that holds its rows
    first_document: int  # in its batch
    first_row: int  # in its part
    first_vector: int  # in the corpus
    documents: int
    rows: int
    vectors: int

    @property
    def bounds(self) -> tuple[int, int]:
        """Of its documents in its batch."""
        return self.first_document, self.first_document + self.documents

    @property
    def encoded_file(self) -> str:
        return f"encoded/{self.number}.npz"

    @property
    def partial_folder(self) -> str:
        """Holds the saved parts of a unit whose encoding is unfinished."""
        return f"encoded/{self.number}"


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


def as_one(units: Sequence[Unit]) -> Unit:
    """Consecutive units of one batch."""
    documents, rows = sum(unit.documents for unit in units), sum(unit.rows for unit in units)
    return replace(units[0], documents=documents, rows=rows, vectors=vectors_in(units))


def runs_of(
    units: Sequence[Unit], rows: int, fixed: Mapping[int, int] | None = None
) -> Iterator[Sequence[Unit]]:
    """Divides units among tasks, each of which gets one unit, or more with at most `rows` in all.

    `fixed` maps the first numbers of some runs to their lengths, which are kept as they are.
    """
    start, fixed = 0, fixed or {}
    while start < len(units):
        stop, room = start + 1, rows - units[start].rows
        while room > 0 and stop < len(units) and units[stop].number not in fixed:
            room -= units[stop].rows
            stop += room >= 0
        stop = start + fixed.get(units[start].number, stop - start)
        yield units[start:stop]
        start = stop


def unit_rows(total_rows: int, is_text: bool) -> int:
    least, most = TEXT_UNIT_ROWS if is_text else GIVEN_UNIT_ROWS
    return max(least, min(total_rows // UNITS_WANTED, most))


class Batch(NamedTuple):
    name: str
    part: int
    rows: np.ndarray  # of each document
    vectors: np.ndarray  # likewise


def cut_units(batches: Iterable[Batch], max_rows: int) -> Units:
    """The cuts depend only on the corpus, so any number of workers builds the same index."""
    names, table, cutter = [], array("q"), SegmentCutter()
    row = vector = last_part = 0  # where the batch starts
    for number, batch in enumerate(batches):
        names.append(batch.name)
        row, last_part = row if batch.part == last_part else 0, batch.part
        rows, vectors = (
            np.cumulative_sum(each, dtype=np.int64, include_initial=True)
            for each in (batch.rows, batch.vectors)
        )
        for segment, start, end in cutter.cut(batch.vectors):
            while start < end:
                fitting = int(rows.searchsorted(rows[start] + max_rows, "right")) - 1
                stop = min(max(fitting, start + 1), end)
                firsts = start, row + rows[start], vector + vectors[start]
                counts = stop - start, rows[stop] - rows[start], vectors[stop] - vectors[start]
                table.extend((number, segment, batch.part, *firsts, *counts))
                start = stop
        row, vector = row + rows[-1], vector + vectors[-1]
    return Units(np.array(names), np.frombuffer(table, np.int64).reshape(-1, 9))
