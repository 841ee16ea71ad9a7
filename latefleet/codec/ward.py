"""Ward's clustering of a few vectors: merges the two clusters that add the least variance."""

import numpy as np

from latefleet.simd.dots import aligned, padded
from latefleet.simd.rotation import rotate_into, to_float32
from latefleet.simd.target import kernel
from latefleet.simd.vectors import LANES

_FAR = np.float32(np.inf)


def cluster(vectors: np.ndarray, count: int) -> np.ndarray:
    """Each unit vector's cluster, of `count` numbered by first member. Memory is quadratic."""
    vectors = to_float32(vectors)
    n, dim = vectors.shape
    width = padded(n) | LANES  # rows a power of two apart would fight for the same cache lines
    columns, products = aligned((dim, width), np.float32), aligned((width, width), np.float32)
    columns[:, :n] = vectors.T
    _multiply(vectors.ctypes.data, n, columns, products.ctypes.data)
    return _merge(products, n, count)


def unit_means(vectors: np.ndarray, clusters: np.ndarray, count: int) -> np.ndarray:
    """float32 [count, dim]."""
    return _unit_means(to_float32(vectors), clusters, count)


@kernel
def _multiply(vectors: int, n: int, columns: np.ndarray, out: int) -> None:
    rotate_into(vectors, n, columns, out)


@kernel
def _merge(costs: np.ndarray, n: int, count: int) -> np.ndarray:
    """`costs` starts as n unit vectors' dot products. A cluster uses its first member's row."""
    sizes, parents = np.ones(n, np.float32), np.arange(n)
    partners, cheapest = np.zeros(n, np.int64), np.empty(n, np.float32)
    for row in range(n):
        for column in range(n):
            costs[row, column] = np.float32(1) - costs[row, column]
        costs[row, row] = _FAR
        partners[row] = costs[row, :n].argmin()
        cheapest[row] = costs[row, partners[row]]

    left = n
    while left > count:
        # A merge makes no other merge cheaper, so an outdated cost is a lower bound.
        row = int(cheapest.argmin())
        if costs[row, partners[row]] != cheapest[row]:
            partners[row] = costs[row, :n].argmin()
            cheapest[row] = costs[row, partners[row]]
            continue
        kept, gone = min(row, partners[row]), max(row, partners[row])
        a, b, cost = sizes[kept], sizes[gone], cheapest[row]
        for other in range(n):  # the update of Lance and Williams
            size = sizes[other]
            summed = (a + size) * costs[kept, other] + (b + size) * costs[gone, other]
            costs[kept, other] = (summed - size * cost) / (a + b + size)
        for other in range(n):
            costs[other, kept], costs[other, gone] = costs[kept, other], _FAR
        costs[gone] = cheapest[gone] = _FAR
        sizes[kept], parents[gone] = a + b, kept
        left -= 1

    clusters, following = np.empty(n, np.int64), 0
    for row in range(n):
        clusters[row] = following if parents[row] == row else clusters[parents[row]]
        following += parents[row] == row
    return clusters


@kernel
def _unit_means(vectors: np.ndarray, clusters: np.ndarray, count: int) -> np.ndarray:
    means = np.zeros((count, vectors.shape[1]), np.float32)
    firsts = np.empty(count, np.int64)
    for row in range(len(vectors) - 1, -1, -1):
        mean, firsts[clusters[row]] = means[clusters[row]], row
        for at in range(len(mean)):
            mean[at] += vectors[row, at]
    for row, mean in enumerate(means):
        length = np.sqrt(np.square(mean).sum())
        if length > 1e-3:
            mean /= length
        else:  # opposite vectors can cancel out
            mean[:] = vectors[firsts[row]]
    return means
