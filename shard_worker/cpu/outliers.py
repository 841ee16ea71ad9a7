"""Finds the rows whose best match is an outlier: a stored vector that lies far from its centroid.

Rare words give such vectors, and so do documents unlike those that the codebook was trained on.
Their centroids say little about them, so no depth of probing finds them. Their residuals are
therefore copied together and scanned, against one direction: the sum of the query's vectors.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import (
    LANES,
    address_of,
    convert,
    lanes_at_least,
    load,
    look_up,
    lowest_bit,
    prefetch,
    read,
    shift_right,
    splat,
    store,
)
from shard_worker.cpu.gather import is_allowed
from shard_worker.cpu.keys import heap_push, make_key, score_of
from shard_worker.cpu.paging import will_read
from shard_worker.cpu.scratch import Query, Scan
from shard_worker.cpu.tables import LENGTH, WEIGHTS, Documents, Pointers
from shard_worker.documents.document_map import DocumentMap, SegmentSlice
from shard_worker.plan import MOST_OUTLIERS

_NEWEST = 2**24  # vectors, among which they are looked for
_SHARE, _OLDEST = 1 / 8, 2**14  # an outlier is as far as this share of so many of the oldest are
_AT_ONCE = 2**20  # vectors
_AHEAD = 2048  # bytes


class Outliers(NamedTuple):
    """In blocks of 32, one in each lane. A row's are together. The padding has a weight of 0."""

    residuals: np.ndarray  # uint8 [blocks, residual bytes, 32]
    weights: np.ndarray  # uint8 [blocks, 32]: each residual's, as a share of the largest
    rows: np.ndarray  # int32 [blocks, 32]
    least: int  # the lowest byte of a residual's weight that makes its vector an outlier


NONE = Outliers(
    np.zeros((0, 0, 0), np.uint8), np.zeros((0, 0), np.uint8), np.zeros((0, 0), np.int32), 0
)


def find_outliers(document_map: DocumentMap, first: int = 0, least: int = 0) -> Outliers:
    """Those of the slices from `first` on. Without `least`, the oldest vectors set it.

    It is raised if there would be too many.
    """
    slices, codebook = document_map.slices[first:], document_map.codebook
    least = least or _least_weight([each.segment.weights for each in slices])
    spans = list(_newest(slices, document_map.first_rows[first:-1]))
    weights = [will_read(each.segment.weights[span])[:, 1] for each, span, _ in spans]
    counts = sum((np.bincount(each, minlength=256) for each in weights), np.zeros(256, np.int64))
    least = max(least, int(np.sum(counts[::-1].cumsum() > MOST_OUTLIERS)))
    shares = np.rint(255 * codebook.weights[1] / max(codebook.weights[1, -1], 1e-30))
    parts = []
    for (each, span, first_row), own in zip(spans, weights, strict=True):
        [chosen] = (own >= least).nonzero()
        residuals = will_read(each.segment.residuals[span]).take(chosen, axis=0)
        rows = each.offsets.searchsorted(span.start + chosen, "right") + (first_row - 1)
        columns = residuals, shares[own[chosen]].astype(np.uint8), rows.astype(np.int32)
        parts.append([*map(_in_blocks, columns)])
    if not parts:
        return NONE._replace(least=least)
    residuals, shares, rows = map(np.concatenate, zip(*parts, strict=True))
    return Outliers(residuals, shares, rows, least)


def _newest(
    slices: Sequence[SegmentSlice], first_rows: Sequence[int]
) -> Iterator[tuple[SegmentSlice, slice, int]]:
    """Spans of vectors, each with its slice and that slice's first row."""
    left = _NEWEST
    for each, row in zip(slices[::-1], first_rows[::-1], strict=True):
        start, stop = max(each.offsets[0], each.offsets[-1] - left), each.offsets[-1]
        left -= stop - start
        for low in range(start, stop, _AT_ONCE):
            yield each, slice(low, min(low + _AT_ONCE, stop)), row


def _least_weight(weights: Sequence[np.ndarray]) -> int:
    """0 if there are no vectors."""
    sample = next((each[:_OLDEST, 1] for each in weights if len(each)), None)
    return 0 if sample is None else int(np.quantile(sample, 1 - _SHARE)) + 1


def _in_blocks(column: np.ndarray) -> np.ndarray:
    padding = np.zeros((-len(column) % LANES, *column.shape[1:]), column.dtype)
    blocks = np.concatenate([column, padding]).reshape(-1, LANES, *column.shape[1:])
    return np.moveaxis(blocks, 1, -1).copy()


@kernel
def scan_outliers(
    documents: Documents,
    outliers: tuple[Outliers, Outliers],
    query: Query,
    work: Scan,
    count: int,
    allowed: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fills `out` with keys of the rows whose residuals score best. Returns their count."""
    _fill_tables(documents, query, count, work)
    tables, scores = work.tables[: documents.residual_bytes], work.scores
    found = row = best = 0
    least = 1  # the score that an outlier needs
    for own in outliers:
        for block in range(len(own.rows)):
            summed = _score_block(address_of(own.residuals[block]), tables)
            summed = summed * convert(load(address_of(own.weights[block]), np.uint8), np.int32)
            lanes = lanes_at_least(summed, splat(least, np.int32))
            store(address_of(scores), summed)
            while lanes:
                lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                if own.rows[block, lane] != row and best:
                    found, best = heap_push(out, found, len(out), make_key(best, row)), 0
                    least = score_of(out[0]) + 1 if found == len(out) else 1
                row = own.rows[block, lane]
                best = max(best, scores[lane] * is_allowed(allowed, row))
    return heap_push(out, found, len(out), make_key(best, row)) if best else found


@inner
def _fill_tables(documents: Documents, query: Query, count: int, work: Scan) -> None:
    width, nbits = documents.residual_bytes, documents.nbits
    exact, tables, largest = work.exact[:width], work.tables[:width], 1e-300
    exact[:] = 0
    for at in range(documents.dim):
        component = 0.0
        for lane in range(count):
            component += query.rotated[lane, at]
        half, shift = divmod(at // width * nbits, 4)
        row = exact[at % width, half]
        for value in range(16):
            row[value] += component * documents.levels[0, value >> shift & (1 << nbits) - 1]
    for score in exact.flat:
        largest = max(largest, abs(score))
    # Two entries must add up within a byte, and all of a residual's within 16 bits.
    factor = min(63, 2**14 // width - 1) / largest
    for byte in range(width):
        for half in range(2):
            for value in range(LANES):
                tables[byte, half, value] = np.rint(exact[byte, half, value & 15] * factor)


@inner
def _score_block(residuals: int, tables: np.ndarray) -> Any:
    sums, table = splat(0, np.int16), address_of(tables)
    for at in range(0, len(tables) * LANES, LANES):
        prefetch(residuals + at + _AHEAD)
        packed = load(residuals + at, np.uint8)
        low = look_up(load(table + 2 * at, np.int8), packed & splat(15, np.uint8))
        high = look_up(load(table + 2 * at + LANES, np.int8), shift_right(packed, 4))
        sums = sums + convert(low + high, np.int16)
    return convert(sums, np.int32)


@inner
def list_outliers(row: Pointers, least: int, out: np.ndarray) -> int:
    """Writes the positions of the row's outliers. Returns their count."""
    found = 0
    for token in range(row[LENGTH]):
        out[np.uint64(found)] = token
        found += read(row[WEIGHTS] + 2 * token + 1, np.uint8) >= least
    return found
