"""Multiplies vectors by the codec's rotation.

Unlike BLAS it starts no threads, and a vector's result does not depend on the rest of its batch.
"""

import numpy as np

from latefleet.simd.dots import aligned, padded
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import (
    LANES,
    address_of,
    load,
    load_halves,
    multiply_add,
    read,
    splat,
    store,
)

_RUN = 4  # vectors that share each load of the matrix


class Rotation:
    def __init__(self, matrix: np.ndarray) -> None:
        self.dim = len(matrix)
        self.matrix = aligned((self.dim, padded(self.dim)), np.float32)
        self.matrix[:, : self.dim] = matrix

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """[n, dim] to float32 [n, dim]."""
        out = np.empty((len(vectors) + _RUN, padded(self.dim)), np.float32)
        source = to_float32(vectors)
        _rotate(source.ctypes.data, len(source), self.matrix, out.ctypes.data)
        return np.ascontiguousarray(out[: len(vectors), : self.dim])


def to_float32(vectors: np.ndarray) -> np.ndarray:
    """C-contiguous. NumPy converts float16 one number at a time, ten times slower."""
    if vectors.dtype != np.float16 or vectors.size % LANES:
        return np.ascontiguousarray(vectors, np.float32)
    source, out = np.ascontiguousarray(vectors), np.empty(vectors.shape, np.float32)
    _widen(source.ctypes.data, out.ctypes.data, out.size)
    return out


@inner
def rotate_into(vectors: int, count: int, matrix: np.ndarray, out: int) -> None:
    """From float32 [count, dim] to [count rounded up to 4, padded dim], both by address."""
    dim, width = matrix.shape
    for first in range(0, count, _RUN):
        a = vectors + first * dim * 4
        b = a + min(1, count - 1 - first) * dim * 4
        c = a + min(2, count - 1 - first) * dim * 4
        d = a + min(3, count - 1 - first) * dim * 4
        for column in range(0, width * 4, LANES * 4):
            sum_a = sum_b = sum_c = sum_d = splat(0, np.float32)
            for at in range(0, dim * 4, 4):
                row = load(address_of(matrix) + at * width + column, np.float32)
                sum_a = multiply_add(row, splat(read(a + at, np.float32), np.float32), sum_a)
                sum_b = multiply_add(row, splat(read(b + at, np.float32), np.float32), sum_b)
                sum_c = multiply_add(row, splat(read(c + at, np.float32), np.float32), sum_c)
                sum_d = multiply_add(row, splat(read(d + at, np.float32), np.float32), sum_d)
            target = out + first * width * 4 + column
            store(target, sum_a)
            store(target + width * 4, sum_b)
            store(target + width * 8, sum_c)
            store(target + width * 12, sum_d)


@kernel
def _rotate(vectors: int, count: int, matrix: np.ndarray, out: int) -> None:
    rotate_into(vectors, count, matrix, out)


@kernel
def _widen(halves: int, out: int, count: int) -> None:
    for at in range(0, count, LANES):
        store(out + 4 * at, load_halves(halves + 2 * at))
