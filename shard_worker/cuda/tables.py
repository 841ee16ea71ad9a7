"""A shard's arrays, laid out for the kernels."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from latefleet.codec.codebook import Codebook
from latefleet.simd.dots import ROW_SCALE

LOAD_VECTORS = 2**21  # handled at once while loading
PILES = 64  # a cell's list is in the order of its ordinals' remainders by this
_USUAL_LENGTH = 128  # of the documents that an empty shard will get
_MIN_DOT = 16  # the shortest side of a tensor-core product


class StoredVectors(NamedTuple):
    codes: torch.Tensor  # int32 [vectors]
    weights: torch.Tensor  # uint8 [vectors, 2]
    residuals: torch.Tensor  # uint8 [vectors, width], on the device or in host memory


class InvertedLists(NamedTuple):
    """One list for each cell, merged over all segments."""

    offsets: torch.Tensor  # int64 [ncentroids + 1]
    documents: torch.Tensor  # int32: ordinals


class Tables(NamedTuple):
    """`padded` is dim with each plane (one nbits field of every residual byte) zero-padded."""

    nbits: int
    rotation: torch.Tensor  # float32 [dim, padded]
    centroids: torch.Tensor  # int8 [ncentroids, padded]
    levels: torch.Tensor  # float32 [2 ** nbits]
    level_bytes: torch.Tensor  # int8 [16]: the levels, scaled so that the widest is ROW_SCALE
    weight_values: torch.Tensor  # float32 [2, 256]
    starts: torch.Tensor  # int64 [documents], by ordinal: the first vector in `stored`
    lengths: torch.Tensor  # int32 [documents], by ordinal
    stored: StoredVectors
    lists: InvertedLists
    usual_length: int  # in vectors. The kernels are compiled for it
    fine_centroids: torch.Tensor | None = None  # float32, if the codebook has remainders

    @property
    def vectors(self) -> int:
        return self.stored.codes.shape[0]


def padded_dim(codebook: Codebook) -> int:
    return -(-codebook.residual_bytes // _MIN_DOT) * _MIN_DOT * (8 // codebook.nbits)


def make_tables(
    codebook: Codebook,
    offsets: np.ndarray,
    rows: np.ndarray,
    stored: StoredVectors,
    beside: Tables | None = None,
) -> Tables:
    """`offsets` [documents + 1] is in storage order, and `rows` has each ordinal's place there.

    The tables share their codebook's arrays and their compiled kernels with those `beside`.
    """

    def put(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        # Kernels read rows end to end, and torch would keep a transposed array's strides.
        return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=stored.codes.device)

    starts, lengths = put(offsets[rows], torch.int64), put(np.diff(offsets)[rows], torch.int32)
    lists = _invert(stored.codes, starts, lengths, codebook.ncentroids)
    if beside is not None:
        return beside._replace(starts=starts, lengths=lengths, stored=stored, lists=lists)
    widest = np.abs(codebook.levels).max() or 1
    return Tables(
        nbits=codebook.nbits,
        rotation=put(_pad_planes(codebook.rotation, codebook), torch.float32),
        centroids=put(_pad_planes(codebook.centroids, codebook), torch.int8),
        levels=put(codebook.levels, torch.float32),
        level_bytes=put(np.resize(np.rint(codebook.levels / widest * ROW_SCALE), 16), torch.int8),
        weight_values=put(codebook.weights, torch.float32),
        starts=starts,
        lengths=lengths,
        stored=stored,
        lists=lists,
        usual_length=len(stored.codes) // len(rows) if len(rows) else _USUAL_LENGTH,
        fine_centroids=None
        if codebook.centroid_remainders is None
        else put(_pad_planes(codebook.fine_centroids(), codebook), torch.float32),
    )


def _pad_planes(vectors: np.ndarray, codebook: Codebook) -> np.ndarray:
    padded = np.zeros((len(vectors), padded_dim(codebook)), vectors.dtype)
    plane, byte = np.divmod(np.arange(codebook.dim), codebook.residual_bytes)
    padded[:, plane * (padded.shape[1] * codebook.nbits // 8) + byte] = vectors
    return padded


def _invert(
    codes: torch.Tensor, starts: torch.Tensor, lengths: torch.Tensor, ncentroids: int
) -> InvertedLists:
    """Counts, then fills, a run of documents at a time, so that little memory is needed."""
    list_offsets = starts.new_zeros(ncentroids + 1)
    for cells, _ in _entries(codes, starts, lengths):
        list_offsets[1:] += cells.bincount(minlength=ncentroids)
    list_offsets = list_offsets.cumsum(0)

    documents = codes.new_empty(int(list_offsets[-1]))
    cursors = list_offsets[:-1].clone()
    for cells, owners in _entries(codes, starts, lengths):
        counts = cells.bincount(minlength=ncentroids)
        cursors += counts
        shifts = cursors - counts.cumsum(0)
        documents[shifts[cells] + torch.arange(len(cells), device=cells.device)] = owners
    return InvertedLists(list_offsets, documents)


def _entries(
    codes: torch.Tensor, starts: torch.Tensor, lengths: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each run's distinct pairs of cell and document, by cell. The runs go pile by pile."""
    dealt = torch.arange(-(-len(lengths) // PILES) * PILES, dtype=torch.int32, device=codes.device)
    dealt = dealt.view(-1, PILES).T.flatten()
    dealt = dealt[dealt < len(lengths)]
    limits = torch.arange(0, len(codes), LOAD_VECTORS, device=codes.device)
    cuts = torch.searchsorted(lengths[dealt].cumsum(0), limits).tolist()
    for start, stop in pairwise(sorted({*cuts, len(dealt)})):
        ordinals = dealt[start:stop]
        own = lengths[ordinals].long()
        owners = torch.repeat_interleave(own)
        shifts = starts[ordinals] - (own.cumsum(0) - own)
        cells = codes[shifts[owners] + torch.arange(len(owners), device=codes.device)].long()
        pairs = (cells << 32 | owners).unique()
        yield pairs >> 32, ordinals[pairs & (2**32 - 1)]
