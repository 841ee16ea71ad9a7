"""The read-only arrays that the kernels search, made once when a shard loads."""

from typing import NamedTuple

import numpy as np

from latefleet.codec.codebook import Codebook
from latefleet.index.derived.postings import CellLists, RowRange, invert
from latefleet.simd.dots import LANE_SCALE, ROW_SCALE, as_rows
from latefleet.simd.target import inner
from latefleet.simd.vectors import LANES, read
from shard_worker.documents.document_map import DocumentMap

Pointers = tuple[int, int, int, int]  # where one row's vectors are
CODES, WEIGHTS, RESIDUALS, LENGTH = range(4)
# The columns of Documents.slices. The first three are as above, for the whole segment. SHIFT turns
# a shard's row into the segment's. The rest are the segment's arrays, and its number of documents.
FIRST_ROW, SHIFT, ROW_OFFSETS, IDS, ID_OFFSETS, FIRST_ROWS, DOCUMENTS = range(3, 10)
# The columns of the table of cell lists: their two arrays, the range of their rows that lies in
# this shard, and what turns an entry into the shard's row.
BOUNDS, ENTRIES, ENTRY_BYTES, START, STOP, TO_SHARD = range(6)
COARSE_LEVEL = 96  # the largest residual level in int8 scoring; about as precise as the weights
FINE_LEVEL = 2**15 - 1  # the same in float32 scoring
FEW_DIMENSIONS = 16  # with fewer, a component can be a whole vector, and is clipped to a byte
# A small residual's components are a step or two long, and would all round the same way. Their
# errors would then add up, and hide a query vector's best token. Varied thresholds prevent that.
_DITHER = (np.arange(LANES) * 13 % LANES * 8 + 4).astype(np.uint8)


class Cells(NamedTuple):
    """The codebook, as the probe reads it."""

    rotation: np.ndarray  # float32 [dim, padded dim]
    mean_rows: np.ndarray  # the first is the mean of the group centres
    centre_rows: np.ndarray
    centroid_rows: np.ndarray
    group_offsets: np.ndarray


class Documents(NamedTuple):
    """Where each row's vectors are, and how to decode them."""

    slices: np.ndarray  # int64 [slices, 10]
    rows: int
    is_cold: bool  # whether the mapped files are likely to be read from disk
    centroid_rows: np.ndarray
    remainder_rows: np.ndarray  # laid out as centroid_rows; empty if the codebook has none
    levels: np.ndarray  # int8 [3, 32]: look-up tables of coarse levels, and of fine ones' bytes
    dither: np.ndarray  # uint8 [32]: what is added to components, in 256ths, to round them
    coarse_weights: np.ndarray  # int16 [2, 256]: weight byte to integer factor, times 256
    fine_weights: np.ndarray  # float32 [2, 256]: weight byte to exact factor
    dim: int
    nbits: int
    residual_bytes: int
    code_bytes: int
    noise: int  # the standard deviation of an integer score's error, or more


@inner
def code_at(codes: int, token: int, code_bytes: int) -> int:
    if code_bytes == 2:
        return np.int64(read(codes + 2 * token, np.uint16))  # type: ignore[return-value]
    return np.int64(read(codes + 4 * token, np.uint32))  # type: ignore[return-value]


def make_cells(codebook: Codebook) -> Cells:
    rows = codebook.assigner
    mean = as_rows(np.rint(codebook.group_centres.mean(0, keepdims=True)).astype(np.int8))
    return Cells(
        codebook.rotate.matrix, mean, rows.centre_rows, rows.centroid_rows, rows.group_offsets
    )


def make_lists(document_map: DocumentMap, first: int = 0) -> tuple[np.ndarray, list[CellLists]]:
    """The table for the slices from `first` on, and the lists, which the caller must keep alive.

    Segments too small to store lists share one set, so that their number costs a search nothing.
    """
    lists, ranges, unlisted = [], [], []
    first_rows = document_map.first_rows[first:-1]
    for slice_, row in zip(document_map.slices[first:], first_rows, strict=True):
        arrays, rows = slice_.segment.arrays, slice_.rows
        if "cell_offsets" in arrays:
            lists.append(CellLists(arrays["cell_offsets"], arrays["cell_documents"]))
            ranges.append((rows.start, rows.stop, row - rows.start))
        else:
            unlisted.append(RowRange(slice_.segment.codes, slice_.offsets, row))
    if unlisted:
        shift, end = unlisted[0].first, unlisted[-1].first + len(unlisted[-1].offsets) - 1
        unlisted = [each._replace(first=each.first - shift) for each in unlisted]
        lists.append(invert(unlisted, document_map.codebook.ncentroids))
        ranges.append((0, end - shift, shift))
    table = [
        (bounds.ctypes.data, entries.ctypes.data, entries.itemsize, *own)
        for (bounds, entries), own in zip(lists, ranges, strict=True)
    ]
    return np.array(table, np.int64).reshape(-1, 6), lists


@inner
def slice_of(slices: np.ndarray, row: int) -> int:
    at, left = 0, len(slices)
    while left > 1:
        half = left >> 1
        at += half * (slices[np.uint64(at + half), FIRST_ROW] <= row)
        left -= half
    return at


@inner
def offsets_address(documents: Documents, row: int) -> int:
    """Of the row's two offsets into its segment's vectors."""
    at = np.uint64(slice_of(documents.slices, row))
    return documents.slices[at, ROW_OFFSETS] + 8 * (row + documents.slices[at, SHIFT])


@inner
def pointers_of(documents: Documents, row: int) -> Pointers:
    slices, at = documents.slices, np.uint64(slice_of(documents.slices, row))
    offsets = slices[at, ROW_OFFSETS] + 8 * (row + slices[at, SHIFT])
    start = read(offsets, np.int64)
    return (
        slices[at, CODES] + start * documents.code_bytes,
        slices[at, WEIGHTS] + start * 2,
        slices[at, RESIDUALS] + start * documents.residual_bytes,
        read(offsets + 8, np.int64) - start,
    )


def make_slices(document_map: DocumentMap, first: int = 0) -> np.ndarray:
    """The table for the slices from `first` on."""
    table = []
    first_rows = document_map.first_rows[first:-1]
    for slice_, row in zip(document_map.slices[first:], first_rows, strict=True):
        segment, ids = slice_.segment, slice_.segment.arrays
        vectors = segment.codes, segment.weights, segment.residuals
        others = segment.row_offsets, ids["ids"], ids["id_offsets"], segment.first_rows
        table += [*map(_address, vectors), row, slice_.rows.start - row]
        table += [*map(_address, others), segment.documents]
    return np.array(table, np.int64).reshape(-1, 10)


def _address(array: np.ndarray | None) -> int:
    assert array is None or array.flags.c_contiguous
    return 0 if array is None else array.ctypes.data


def make_documents(document_map: DocumentMap) -> Documents:
    codebook = document_map.codebook
    largest = float(np.abs(codebook.levels).max())
    relative = np.resize(codebook.levels / largest, LANES)
    fine = np.rint(relative * FINE_LEVEL).astype(np.int16)
    levels = np.array([np.rint(relative * COARSE_LEVEL).astype(np.int16), fine >> 8, fine & 255])
    coarse_factors = [[256], [256 * ROW_SCALE * largest / COARSE_LEVEL]]
    fine_factors = [[1 / ROW_SCALE], [largest / FINE_LEVEL]]
    remainders = codebook.centroid_remainders
    return Documents(
        make_slices(document_map),
        document_map.rows,
        False,
        codebook.assigner.centroid_rows,
        np.zeros((0, 0), np.uint8) if remainders is None else as_rows(remainders),
        levels.astype(np.int8),
        _DITHER,
        np.rint(codebook.weights * coarse_factors).astype(np.int16),
        (codebook.weights * fine_factors).astype(np.float32),
        codebook.dim,
        codebook.nbits,
        codebook.residual_bytes,
        codebook.code_dtype.itemsize,
        _noise(codebook),
    )


def _noise(codebook: Codebook) -> int:
    rounding = ((LANE_SCALE**2 + ROW_SCALE**2) / 12) ** 0.5  # both sides become whole numbers
    if codebook.centroid_remainders is not None:
        # Integers leave the remainders out, and with w_c near 1 all components round alike.
        rounding *= 3
    if codebook.dim < FEW_DIMENSIONS:
        return int(3 * rounding)
    # Many dimensions make a residual's components only a step or two long, and one bit makes them
    # equal. They then round alike, so that their errors add up instead of cancelling.
    return int(rounding * max(1, codebook.dim / 128) * (1.5 if codebook.nbits == 1 else 1))
