"""A shard's arrays, laid out for the kernels."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from latefleet.codec.codebook import Codebook

LOAD_VECTORS = 2**21  # handled at once while loading
_MIN_DOT = 16  # the shortest side of a tensor-core product


class StoredVectors(NamedTuple):
    codes: torch.Tensor  # int32 [vectors]
    weights: torch.Tensor  # uint8 [vectors, 2]
    residuals: torch.Tensor  # uint8 [vectors, width], on the device or in host memory


class InvertedLists(NamedTuple):
    """One list for each cell, merged over all segments. An extra last cell is empty."""

    offsets: torch.Tensor  # int64 [ncentroids + 2]
    documents: torch.Tensor  # int32: ordinals


class Tables(NamedTuple):
    """`padded` is dim with each plane (one nbits field of every residual byte) zero-padded."""

    nbits: int
    rotation: torch.Tensor  # float64 [dim, padded]
    centroids: torch.Tensor  # int8 [ncentroids, padded]
    levels: torch.Tensor  # float32 [2 ** nbits]
    weight_values: torch.Tensor  # float32 [2, 256]
    starts: torch.Tensor  # int64 [documents], by ordinal: the first vector in `stored`
    lengths: torch.Tensor  # int32 [documents], by ordinal
    stored: StoredVectors
    lists: InvertedLists
    fine_centroids: torch.Tensor | None = None  # float32, if the codebook has remainders


def padded_dim(codebook: Codebook) -> int:
    return -(-codebook.residual_bytes // _MIN_DOT) * _MIN_DOT * (8 // codebook.nbits)


def make_tables(
    codebook: Codebook, offsets: np.ndarray, ordinals: np.ndarray, stored: StoredVectors
) -> Tables:
    """`offsets` [documents + 1] and `ordinals` [documents] are in storage order."""

    def put(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        # Kernels read rows end to end, and torch would keep a transposed array's strides.
        return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=stored.codes.device)

    rows = np.argsort(ordinals)
    return Tables(
        nbits=codebook.nbits,
        rotation=put(_pad_planes(codebook.rotation, codebook), torch.float64),
        centroids=put(_pad_planes(codebook.centroids, codebook), torch.int8),
        levels=put(codebook.levels, torch.float32),
        weight_values=put(codebook.weights, torch.float32),
        starts=put(offsets[rows], torch.int64),
        lengths=put(np.diff(offsets)[rows], torch.int32),
        stored=stored,
        lists=_invert(stored.codes, offsets, put(ordinals, torch.int64), codebook.ncentroids),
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
    codes: torch.Tensor, offsets: np.ndarray, ordinals: torch.Tensor, ncentroids: int
) -> InvertedLists:
    """Counts, then fills, a run of documents at a time, so that little memory is needed."""
    list_offsets = ordinals.new_zeros(ncentroids + 2)
    for cells, _ in _entries(codes, offsets, ordinals):
        list_offsets[1:] += cells.bincount(minlength=ncentroids + 1)
    list_offsets = list_offsets.cumsum(0)

    documents = codes.new_empty(int(list_offsets[-1]))
    cursors = list_offsets[:-1].clone()
    for cells, owners in _entries(codes, offsets, ordinals):
        counts = cells.bincount(minlength=ncentroids + 1)
        cursors += counts
        shifts = cursors - counts.cumsum(0)
        documents[shifts[cells] + torch.arange(len(cells), device=cells.device)] = owners.int()
    return InvertedLists(list_offsets, documents)


def _entries(
    codes: torch.Tensor, offsets: np.ndarray, ordinals: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each run's distinct pairs of cell and document, by cell."""
    cuts = np.searchsorted(offsets, np.arange(0, offsets[-1], LOAD_VECTORS))
    for start, stop in pairwise(np.unique([*cuts, len(ordinals)]).tolist()):
        lengths = torch.tensor(np.diff(offsets[start : stop + 1]), device=codes.device)
        owners = ordinals[start:stop].repeat_interleave(lengths)
        cells = codes[offsets[start] : offsets[stop]].long()
        pairs = (cells << 32 | owners).unique()
        yield pairs >> 32, pairs & (2**32 - 1)
