"""The residual codec: a stored vector is `w_c * centroid + w_r * levels`, in a rotated space."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.codec.assignment import Assigner
from latefleet.simd.dots import ROW_SCALE
from latefleet.simd.rotation import Rotation, to_float32
from latefleet.simd.target import sum_kernel

UNIT_TOLERANCE = 0.02
REMAINDER_SCALE = 256
_BATCH = 2**15


class Compressed(NamedTuple):
    codes: np.ndarray  # uint16 [n], or uint32 with more than 65,536 centroids
    weights: np.ndarray  # uint8 [n, 2]: positions in the codebook's tables for w_c and w_r
    # uint8 [n, width]. Byte j holds dimensions j, j + width, j + 2 * width, ... from its low bits
    # up, so that one shift and one mask unpack a run of neighbouring dimensions.
    residuals: np.ndarray


@dataclass(frozen=True, eq=False)
class Codebook:
    centroids: np.ndarray  # int8 [ncentroids, dim]: rotated unit vectors times 127
    group_centres: np.ndarray  # int8 [groups, dim], likewise
    group_offsets: np.ndarray  # int64 [groups + 1]: a group is a run of centroids
    rotation: np.ndarray  # float32 [dim, dim], orthogonal: rotated = vector @ rotation
    levels: np.ndarray  # float32 [2 ** nbits], ascending
    weights: np.ndarray  # float32 [2, 256], ascending: the values of w_c, and of w_r
    # int8 [ncentroids, dim]: each centroid's rounding error, times 256. An imported index needs it
    # for final scores, because its residuals were computed against unrounded centroids.
    centroid_remainders: np.ndarray | None = None

    @property
    def dim(self) -> int:
        return self.centroids.shape[1]

    @property
    def ncentroids(self) -> int:
        return len(self.centroids)

    @property
    def nbits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def residual_bytes(self) -> int:
        return -(-self.dim * self.nbits // 8)

    @property
    def code_dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.ncentroids <= 2**16 else np.uint32)

    @cached_property
    def assigner(self) -> Assigner:
        return Assigner(self.centroids, self.group_centres, self.group_offsets)

    @cached_property
    def rotate(self) -> Rotation:
        return Rotation(self.rotation)

    def arrays(self) -> dict[str, np.ndarray]:
        named = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: array for name, array in named.items() if array is not None}

    def fine_centroids(self, codes: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Centroids times 127: float32 with the remainders added if there are any, or else int8."""
        if self.centroid_remainders is None:
            return self.centroids[codes]
        return self.centroids[codes] + self.centroid_remainders[codes] / np.float32(REMAINDER_SCALE)

    def allocate(self, count: int) -> Compressed:
        """Uninitialised columns for `count` vectors."""
        weights, residuals = (np.empty((count, n), np.uint8) for n in (2, self.residual_bytes))
        return Compressed(np.empty(count, self.code_dtype), weights, residuals)

    def compress(self, vectors: np.ndarray) -> Compressed:
        """Unit vectors [n, dim], float16 or float32."""
        out = self.allocate(len(vectors))
        for start in range(0, len(vectors), _BATCH):
            rows = slice(start, start + _BATCH)
            rotated = self.rotate(vectors[rows])
            out.codes[rows] = codes = self.assigner(rotated)
            tables = (self.centroids, self.centroid_remainders, self.levels, self.weights)
            _quantise(rotated, codes, *tables, self.nbits, out.weights[rows], out.residuals[rows])
        return out

    def decompress(self, stored: Compressed) -> np.ndarray:
        """The stored vectors, float32 [n, dim], in the space they came from."""
        shifts = range(0, 8, self.nbits)
        planes = [(stored.residuals >> shift) & (len(self.levels) - 1) for shift in shifts]
        residuals = self.levels[np.concatenate(planes, axis=1)[:, : self.dim]]
        centroids = self.fine_centroids(stored.codes) / np.float32(ROW_SCALE)
        centroid_weights = self.weights[0, stored.weights[:, :1]]
        residual_weights = self.weights[1, stored.weights[:, 1:]]
        return (centroid_weights * centroids + residual_weights * residuals) @ self.rotation.T


def check_unit_vectors(vectors: np.ndarray, first_row: int = 0) -> None:
    for start in range(0, len(vectors), _BATCH):
        batch = to_float32(vectors[start : start + _BATCH])
        lengths = np.sqrt(np.einsum("ij,ij->i", batch, batch))
        wrong = np.flatnonzero(~(np.abs(lengths - 1) <= UNIT_TOLERANCE))
        if not len(wrong):
            continue
        row = first_row + start + wrong[0]
        if not np.isfinite(vectors[start + wrong[0]]).all():
            raise InvalidArgument(f"the vector in row {row} holds NaN or infinity")
        raise InvalidArgument(
            f"the vector in row {row} has length {lengths[wrong[0]]:.3g}, but document vectors "
            "must have length 1: normalise them, and drop any padding rows"
        )


@sum_kernel
def _quantise(
    rotated: np.ndarray,
    codes: np.ndarray,
    centroids: np.ndarray,
    remainders: np.ndarray | None,
    levels: np.ndarray,
    tables: np.ndarray,
    nbits: int,
    weights: np.ndarray,
    residuals: np.ndarray,
) -> None:
    dim, width = rotated.shape[1], residuals.shape[1]
    centroid = np.empty(dim, np.float32)
    residual = np.empty(dim, np.float32)
    decoded = np.empty(dim, np.float32)
    buckets = np.zeros(width * (8 // nbits), np.uint8)
    for row in range(len(rotated)):
        vector, stored, packed = rotated[row], centroids[codes[row]], residuals[row]
        cc = cv = vv = np.float32(0)
        for at in range(dim):
            centroid[at] = stored[at] * np.float32(1 / ROW_SCALE)
            if remainders is not None:  # decided when the kernel is compiled
                remainder = remainders[codes[row], at]
                centroid[at] += remainder * np.float32(1 / ROW_SCALE / REMAINDER_SCALE)
            cc += centroid[at] * centroid[at]
            cv += centroid[at] * vector[at]
            vv += vector[at] * vector[at]
        along = cv / cc
        spread = np.float32(np.sqrt(max(vv - along * cv, 0) / dim))
        for at in range(dim):
            residual[at] = vector[at] - along * centroid[at]
            buckets[at] = 0
            decoded[at] = levels[0]
        for level in range(1, len(levels)):
            value = levels[level]
            cut = (levels[level - 1] + value) * np.float32(0.5) * spread
            for at in range(dim):
                buckets[at] += residual[at] > cut
                decoded[at] = value if residual[at] > cut else decoded[at]
        packed[:] = 0
        for plane in range(8 // nbits):
            run = buckets[plane * width :]
            for at in range(width):
                packed[at] |= run[at] << (plane * nbits)

        # The weights keep the vector's part along its centroid, and its length.
        cl = ll = np.float32(0)
        for at in range(dim):
            cl += centroid[at] * decoded[at]
            ll += decoded[at] * decoded[at]
        across = ll - cl * cl / cc
        weight = spread * np.sqrt(dim / across) if across > 1e-3 * ll else 0.0
        weights[row, 1] = _nearest(tables[1], weight)
        weights[row, 0] = _nearest(tables[0], along - tables[1, weights[row, 1]] * cl / cc)


@sum_kernel
def weight_positions(tables: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """float32 [n, 2] values of w_c and w_r, as the nearest positions in a codebook's tables."""
    positions = np.empty(weights.shape, np.uint8)
    for row in range(len(weights)):
        for column in range(2):
            positions[row, column] = _nearest(tables[column], weights[row, column])
    return positions


@sum_kernel
def _nearest(table: np.ndarray, value: float) -> int:
    below = 0
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        below += step * (table[below + step] <= value)
    return below + (below < 255 and table[below + 1] - value < value - table[below])
