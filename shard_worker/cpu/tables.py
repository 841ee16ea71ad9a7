"""The read-only arrays that the kernels search, made once when a shard loads."""

from typing import NamedTuple

import numpy as np

from latefleet.codec.codebook import Codebook
from latefleet.simd.dots import LANE_SCALE, ROW_SCALE, aligned, as_rows
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import LANES, address_of, read
from shard_worker.documents.document_map import DocumentMap, with_rows

CODES, WEIGHTS, RESIDUALS, LENGTH = range(4)  # the columns of Documents.table
Pointers = tuple[int, int, int, int]  # one document's entry in that table
_POINTERS_BYTES = 32
BEGINS, ENDS, ENTRIES, START, STOP = range(5)  # the columns of InvertedLists.slices
COARSE_LEVEL = 96  # the largest residual level in int8 scoring; about as precise as the weights
FINE_LEVEL = 2**15 - 1  # the same in float32 scoring
FEW_DIMENSIONS = 16  # with fewer, a component can be a whole vector, and is clipped to a byte


class Cells(NamedTuple):
    """The codebook, as the probe reads it."""

    rotation: np.ndarray  # float32 [dim, padded dim]
    centre_rows: np.ndarray
    centroid_rows: np.ndarray
    group_offsets: np.ndarray


class InvertedLists(NamedTuple):
    slices: np.ndarray  # int64 [slices, 5]: pointers to list bounds and entries; start, stop
    cell_sizes: np.ndarray  # int64 [ncentroids]: this shard's vectors in each cell
    ordinals: np.ndarray  # int32 [documents]: the ordinal of each row


class Documents(NamedTuple):
    """Where each document's vectors are, and how to decode them."""

    table: np.ndarray  # int64 [documents, 4], by ordinal: three pointers and a length
    added: np.ndarray  # the same, for the documents written since the load
    ranks: np.ndarray  # of the added documents, as in DocumentMap
    centroid_rows: np.ndarray
    remainder_rows: np.ndarray  # laid out as centroid_rows; empty if the codebook has none
    levels: np.ndarray  # int8 [3, 32]: look-up tables of coarse levels, and of fine ones' bytes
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
    return Cells(codebook.rotate.matrix, rows.centre_rows, rows.centroid_rows, rows.group_offsets)


def make_lists(document_map: DocumentMap) -> tuple[InvertedLists, list[np.ndarray]]:
    """Also returns the arrays that the addresses point into, which the caller must keep."""
    cell_sizes = np.zeros(document_map.codebook.ncentroids, np.int64)
    slices = np.zeros((len(document_map.slices), 5), np.int64)
    kept = []
    for entry, slice_ in zip(slices, document_map.slices, strict=True):
        segment, start, stop = slice_
        begins, ends = segment.cell_offsets[:-1], segment.cell_offsets[1:]
        if start > 0:
            begins = _first_entries(segment.cell_offsets, segment.cell_documents, start)
        if stop < len(segment.offsets) - 1:
            ends = _first_entries(segment.cell_offsets, segment.cell_documents, stop)
        arrays = [begins, ends, segment.cell_documents]
        entry[:] = *(array.ctypes.data for array in arrays), start, stop
        kept += arrays
        _count_codes(slice_.stored.codes, cell_sizes)
    return InvertedLists(slices, cell_sizes, document_map.ordinals), kept


@inner
def pointers_address(documents: Documents, ordinal: int) -> int:
    loaded = len(documents.table)
    if ordinal < loaded:
        return address_of(documents.table) + ordinal * _POINTERS_BYTES
    return address_of(documents.added) + (ordinal - loaded) * _POINTERS_BYTES


@inner
def pointers_of(documents: Documents, ordinal: int) -> Pointers:
    at = pointers_address(documents, ordinal)
    codes, weights = read(at, np.int64), read(at + 8, np.int64)
    return codes, weights, read(at + 16, np.int64), read(at + 24, np.int64)


def make_table(document_map: DocumentMap) -> np.ndarray:
    table = aligned((len(document_map.ids), 4), np.int64)
    for slice_, rows in with_rows(document_map.slices):
        ordinals = document_map.ordinals[rows]
        tokens = slice_.offsets[:-1] - slice_.offsets[0]
        for column, array in enumerate(slice_.stored):
            vector_bytes = array.itemsize * int(np.prod(array.shape[1:]))
            table[ordinals, column] = array.ctypes.data + tokens * vector_bytes
        table[ordinals, LENGTH] = np.diff(slice_.offsets)
    return table


def make_documents(document_map: DocumentMap) -> Documents:
    codebook, table = document_map.codebook, make_table(document_map)
    largest = float(np.abs(codebook.levels).max())
    relative = np.resize(codebook.levels / largest, LANES)
    fine = np.rint(relative * FINE_LEVEL).astype(np.int16)
    levels = np.array([np.rint(relative * COARSE_LEVEL).astype(np.int16), fine >> 8, fine & 255])
    coarse_factors = [[256], [256 * ROW_SCALE * largest / COARSE_LEVEL]]
    fine_factors = [[1 / ROW_SCALE], [largest / FINE_LEVEL]]
    remainders = codebook.centroid_remainders
    return Documents(
        table,
        table[:0],
        document_map.ranks,
        codebook.assigner.centroid_rows,
        np.zeros((0, 0), np.uint8) if remainders is None else as_rows(remainders),
        levels.astype(np.int8),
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


@kernel
def _first_entries(cell_offsets: np.ndarray, entries: np.ndarray, document: int) -> np.ndarray:
    """In each cell's list, where the documents from `document` on begin."""
    firsts = cell_offsets[:-1].copy()
    for cell in range(len(firsts)):
        while firsts[cell] < cell_offsets[cell + 1] and entries[firsts[cell]] < document:
            firsts[cell] += 1
    return firsts


@kernel
def _count_codes(codes: np.ndarray, counts: np.ndarray) -> None:
    for code in codes:
        counts[code] += 1
