"""Joins sorted runs into one, through temporary files, and adds the bitsets for wide ranges."""

import mmap
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from latefleet.index.metadata import kernels
from latefleet.index.metadata.runs import Run
from latefleet.index.metadata.terms import FIELD_END

_TERMS_AT_ONCE = 2**18
_BYTES_AT_ONCE = 2**24
_BLOCKS_PER_COLUMN = 32  # of one value a document. The bitsets then take as much as the postings
_MIN_BLOCK_POSTINGS = 2**12


class _Spool:
    """An array that grows in a file. The file has no name, so nothing is ever left behind."""

    def __init__(self, folder: Path | None, dtype: type, *row: int) -> None:
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        self._dtype, self._row = dtype, row

    def append(self, block: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(block).reshape(-1).data)

    def mapped(self) -> np.ndarray:
        with self._file as file:
            file.flush()
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
        return np.frombuffer(content, self._dtype).reshape(-1, *self._row)


def merged(runs: Iterable[Run], scratch: Path | None) -> Run:
    spools, bounds = _run_spools(scratch), [0]
    objects, term_bytes, postings = _Spool(scratch, np.uint32, 2), 0, 0
    for run in runs:
        ends = run.term_offsets[:-1] + term_bytes, run.posting_offsets[:-1] + postings
        for spool, block in zip(spools, (run.terms, ends[0], run.postings, ends[1]), strict=True):
            spool.append(block)
        objects.append(run.objects)
        term_bytes, postings = term_bytes + len(run.terms), postings + len(run.postings)
        bounds.append(bounds[-1] + len(run.term_offsets) - 1)
    spools[1].append(np.array([term_bytes]))
    spools[3].append(np.array([postings]))
    return _merge(Run(*(spool.mapped() for spool in (*spools, objects))), bounds, scratch)


def _run_spools(scratch: Path | None) -> list[_Spool]:
    return [_Spool(scratch, dtype) for dtype in (np.uint8, np.int64, np.uint32, np.int64)]


def _merge(runs: Run, bounds: list[int], scratch: Path | None) -> Run:
    """`runs` holds the runs end to end, and `bounds` divides its terms among them."""
    terms, term_offsets, postings, posting_offsets = spools = _run_spools(scratch)
    filled = [pair for pair in pairwise(bounds) if pair[0] < pair[1]]
    heap = np.array(sorted(filled, key=lambda pair: _term(runs, pair[0])), np.int64)
    last, term_bytes, listed = -1, 0, 0
    while len(heap):
        order, is_new, size = kernels.merge(
            runs.terms, runs.term_offsets, heap, last, _TERMS_AT_ONCE
        )
        heap, last = heap[:size], int(order[-1])
        ends = _copy(runs.terms, runs.term_offsets, order[is_new], terms) + term_bytes
        term_offsets.append(ends[:-1])
        term_bytes = ends[-1]
        ends = _copy(runs.postings, runs.posting_offsets, order, postings) + listed
        posting_offsets.append(ends[:-1][is_new])
        listed = ends[-1]
    term_offsets.append(np.array([term_bytes]))
    posting_offsets.append(np.array([listed]))
    return Run._make([*(spool.mapped() for spool in spools), runs.objects])


def _copy(values: np.ndarray, offsets: np.ndarray, chosen: np.ndarray, out: _Spool) -> np.ndarray:
    """Appends the chosen lists, and returns their offsets from the first."""
    starts, width = offsets[chosen], values.itemsize
    sizes = offsets[chosen + 1] - starts
    ends = np.cumulative_sum(sizes, include_initial=True)
    cuts = np.flatnonzero(np.diff(ends[:-1] * width // _BYTES_AT_ONCE)) + 1
    for some in zip(np.split(starts * width, cuts), np.split(sizes * width, cuts), strict=True):
        out.append(kernels.concatenate(values.view(np.uint8), *some))
    return ends


def with_bitsets(run: Run, documents: int, scratch: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the postings into blocks, and returns those and their bitsets, as `mark` takes them.

    A bitset includes the blocks before it for as long as no document repeats. So where documents
    have one value each, a range of any width is the difference of two bitsets.
    """
    words = -(-documents // 64)
    bitsets, blocks = _Spool(scratch, np.uint64, words), []
    no_blocks = np.frombuffer(b"", np.int64).reshape(0, 3), _Spool(scratch, np.uint64, 1).mapped()
    total, first = np.zeros(words, np.uint64), 0
    for number, span in enumerate(pairwise(sorted({0, *_cuts(run, documents)}))):
        bits = np.zeros(words, np.uint64)
        kernels.mark(bits, np.array([span]), run.postings, run.objects, documents, 0, *no_blocks)
        total, first = (bits, number) if (total & bits).any() else (total | bits, first)
        bitsets.append(total)
        blocks.append((*span, first))
    return np.array(blocks, np.int64).reshape(-1, 3), bitsets.mapped()


def _cuts(run: Run, documents: int) -> Iterator[int]:
    """Evenly spaced starts of terms, and both ends of each large term and large column."""
    offsets, step = run.posting_offsets, max(documents // _BLOCKS_PER_COLUMN, _MIN_BLOCK_POSTINGS)
    numbers = range(len(offsets) - 1)
    for term in np.searchsorted(offsets, np.arange(step, offsets[-1], step), "right") - 1:
        yield int(offsets[term])
        field, _, rest = _term(run, term).partition(FIELD_END)
        edges = (field + FIELD_END + bytes([rest[0] + more]) for more in (0, 1))
        column = [bisect_left(numbers, edge, key=lambda n: _term(run, n)) for edge in edges]
        for start, stop in offsets[[[term, term + 1], column]].tolist():
            yield from (start, stop) if stop - start >= step // 2 else ()


def _term(run: Run, number: int) -> bytes:
    return run.terms[run.term_offsets[number] : run.term_offsets[number + 1]].tobytes()
