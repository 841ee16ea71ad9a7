"""Converts colbert-ai's `(centroid + buckets) / length` to `w_c * centroid + w_r * levels`.

No residual is quantised again. Reversing a byte's bits gives latefleet's bit order. colbert-ai
packs neighbouring dimensions into a byte and latefleet does not, so the rotation permutes them.
"""

from statistics import NormalDist

import numpy as np

from cluster.plaid.reader import PlaidIndex, Vectors
from latefleet.codec.clustering import CpuClustering
from latefleet.codec.codebook import REMAINDER_SCALE, Codebook, Compressed, weight_positions
from latefleet.codec.sampling import group_count
from latefleet.cores import usable_cores
from latefleet.simd.dots import ROW_SCALE
from latefleet.simd.target import sum_kernel
from latefleet.simd.vectors import address_of, prefetch

_BYTES = np.arange(256, dtype=np.uint8)
_REVERSED = np.packbits(np.unpackbits(_BYTES, bitorder="little"))
_BATCH = 2**15
_AHEAD = 4  # how many vectors ahead a centroid is prefetched


class Normaliser:
    """Finds the factor that scales each colbert-ai vector to length 1."""

    def __init__(self, plaid: PlaidIndex) -> None:
        self._shifts = tuple(range(0, 8, plaid.nbits))
        buckets = (_REVERSED[:, None] >> self._shifts) & (2**plaid.nbits - 1)
        self._centroids, self._unpacked = plaid.centroids, plaid.bucket_weights[buckets]

    def __call__(self, vectors: Vectors) -> np.ndarray:
        codes, residuals = map(np.ascontiguousarray, vectors)
        return _factors(codes, residuals, self._centroids, self._unpacked, self._shifts)


class Converter:
    """`least` and `most` are the smallest and largest normalising factors of the vectors."""

    def __init__(self, plaid: PlaidIndex, least: float, most: float) -> None:
        dim = plaid.dim
        dimensions = np.arange(dim).reshape(-1, 8 // plaid.nbits).T.ravel()
        scaled = plaid.centroids[:, dimensions]
        order, centres, offsets = _group(scaled)
        scaled = scaled[order] * ROW_SCALE
        rounded = np.rint(scaled).clip(-ROW_SCALE, ROW_SCALE)
        remainders = np.rint((scaled - rounded) * REMAINDER_SCALE).clip(-128, 127)
        levels, self._spread = _standard_levels(plaid.bucket_weights)
        # Most of each table is for these vectors, and the rest for those that are added later.
        of_centroid = [
            *np.linspace(least, most, 192),
            *np.linspace(-1, 0.1, 6),
            *np.linspace(0.04, 1.1, 58) ** 0.5,  # equal steps in a vector's length
        ]
        of_residual = [
            *np.linspace(least, most, 128) * self._spread,
            *np.linspace(0, 1.4 / dim**0.5, 128),
        ]
        self.codebook = Codebook(
            centroids=rounded.astype(np.int8),
            group_centres=centres,
            group_offsets=offsets,
            rotation=np.eye(dim, dtype=np.float32)[:, dimensions].copy(),
            levels=levels,
            weights=np.sort([of_centroid, of_residual]).astype(np.float32),
            centroid_remainders=remainders.astype(np.int8),
        )
        self._codes = np.argsort(order).astype(self.codebook.code_dtype)
        self._normaliser = Normaliser(plaid)

    def column(self, name: str, vectors: Vectors) -> np.ndarray:
        """One field of `Compressed`."""
        if name == "codes":
            return self._codes[vectors.codes]
        if name == "residuals":
            return _REVERSED[vectors.residuals]
        weights = self._normaliser(vectors)[:, None] * np.array([1, self._spread], np.float32)
        return weight_positions(self.codebook.weights, weights)

    def restore(self, vectors: Vectors) -> np.ndarray:
        """float32 [n, dim], as the new index will give them."""
        columns = (self.column(name, vectors) for name in Compressed._fields)
        return self.codebook.decompress(Compressed(*columns))


def _group(centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order that puts similar centroids together, and those groups' centres and offsets."""
    clustering = CpuClustering(np.eye(centroids.shape[1]))  # they are rotated already
    [centres] = clustering.kmeans([centroids], [group_count(len(centroids))], 0, usable_cores())
    centres = np.rint(centres * ROW_SCALE).astype(np.int8)
    nearest = clustering.nearest(centres)
    starts = range(0, len(centroids), _BATCH)
    labels = np.concatenate([nearest(centroids[start : start + _BATCH]) for start in starts])
    used, sizes = np.unique(labels, return_counts=True)
    return np.argsort(labels, kind="stable"), centres[used], np.cumsum([0, *sizes])


def _standard_levels(bucket_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The bucket weights scaled to fit a unit Gaussian, as `compress` assumes, and the scale."""
    largest = float(np.abs(bucket_weights).max())
    if largest < 1e-12:  # every vector was its centroid
        return np.linspace(-1.5, 1.5, len(bucket_weights), dtype=np.float32), 0.0
    gaussian = np.array([NormalDist().inv_cdf((at + 0.5) / 500) for at in range(500)])

    def error(spread: float) -> float:
        return float(np.square(gaussian[:, None] - bucket_weights / spread).min(axis=1).sum())

    spread = float(min(largest / np.linspace(0.5, 3, 51), key=error))
    return bucket_weights / spread, spread


@sum_kernel
def _factors(
    codes: np.ndarray,
    residuals: np.ndarray,
    centroids: np.ndarray,
    unpacked: np.ndarray,
    shifts: tuple[int, ...],
) -> np.ndarray:
    """`unpacked` is float32 [256, fields]: the components that each byte stands for.

    A tuple's length is known when the kernel is compiled, so the loop over `shifts` unrolls.
    """
    dim = centroids.shape[1]
    factors, residual = np.empty(len(codes), np.float32), np.empty(dim, np.float32)
    for row in range(len(codes)):
        upcoming = address_of(centroids) + codes[min(row + _AHEAD, len(codes) - 1)] * dim * 4
        for line in range(upcoming, upcoming + dim * 4, 64):
            prefetch(line)
        for at in range(residuals.shape[1]):
            byte = residuals[row, at]
            for field in range(len(shifts)):
                residual[np.uint64(at * len(shifts) + field)] = unpacked[byte, field]
        code, squared = np.uint64(codes[row]), np.float32(0)
        for at in range(dim):
            component = centroids[code, at] + residual[at]
            squared += component * component
        factors[row] = 1 / np.sqrt(squared)
    return factors
