"""Trains a codebook: k-means for coarse groups, then again inside each group."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import faiss
import numpy as np

from latefleet.index.assignment import MAX_GROUP_SIZE, Assigner
from latefleet.index.codec import Codebook
from latefleet.simd.dots import ROW_SCALE, TILE
from latefleet.simd.rotation import Rotation

MAX_CENTROIDS = 2**22
SAMPLE_PER_CENTROID = 32
SAMPLE_PER_GROUP = 96
ITERATIONS = 8
_BATCH = 2**15
# The positive levels of the least-squares quantiser of a unit Gaussian (Lloyd-Max), which is what
# a rotated residual's components are close to.
_LEVELS = {
    1: [0.7979],
    2: [0.4528, 1.5104],
    4: [0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326],
}


class Clustering(Protocol):
    """The arithmetic of training, on float32 [n, dim] vectors. Called from many threads."""

    def kmeans(self, vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
        """float32 [count, dim], each of length 1 or 0."""

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A function from vectors to the position of each one's best int8 centre."""


class CpuClustering:
    def kmeans(self, vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
        kmeans = faiss.Kmeans(
            vectors.shape[1],
            count,
            niter=ITERATIONS,
            spherical=True,
            seed=seed % 2**31,
            min_points_per_centroid=1,
        )
        kmeans.train(vectors)
        return np.asarray(kmeans.centroids)

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return Assigner(centres, centres[:1], np.array([0, len(centres)]))


def centroid_count(total_vectors: int) -> int:
    """16 times the square root, as in ColBERTv2; more past 2**24 vectors, to keep cells small."""
    wanted = 16 * total_vectors**0.5 * max(1, total_vectors / 2**24) ** 0.21
    if 2**16 < wanted < 1.25 * 2**16:  # a few more centroids are not worth wider codes
        wanted = 2**16
    return int(max(1, min(wanted, total_vectors // 4, MAX_CENTROIDS)))


def group_count(centroids: int) -> int:
    return max(1, min(int(centroids**0.5 * 6), centroids // 24))


def sample_size(total_vectors: int) -> int:
    return min(total_vectors, SAMPLE_PER_CENTROID * centroid_count(total_vectors))


def train_codebook(
    sample: np.ndarray,
    total_vectors: int,
    nbits: int,
    seed: int,
    threads: int,
    clustering: Clustering | None = None,
) -> Codebook:
    """`sample` is unit vectors [n, dim]. It may be mapped: only slices of it are held."""
    dim, clustering = sample.shape[1], clustering or CpuClustering()
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.standard_normal((dim, dim)))[0].astype(np.float32)
    rotate = Rotation(rotation)
    if not len(sample):
        sample = np.eye(1, dim, dtype=np.float32)
    wanted = min(centroid_count(total_vectors), len(sample))
    groups = group_count(wanted)

    faiss.omp_set_num_threads(threads)
    picked = random.choice(len(sample), min(len(sample), groups * SAMPLE_PER_GROUP), replace=False)
    centres = _kmeans(clustering, rotate(sample[np.sort(picked)]), groups, seed)
    nearest_group = clustering.nearest(centres)

    def label(start: int) -> np.ndarray:
        return nearest_group(rotate(sample[start : start + _BATCH])).astype(np.uint16)

    def split(rows: np.ndarray) -> np.ndarray:
        faiss.omp_set_num_threads(1)
        # Whole tiles, since a probe pays for whole tiles.
        count = max(1, round(wanted * len(rows) / len(sample) / TILE)) * TILE
        count = min(count, len(rows), wanted, MAX_GROUP_SIZE)
        return _kmeans(clustering, rotate(sample[rows]), count, seed)

    with ThreadPoolExecutor(threads) as pool:
        labels = np.concatenate(list(pool.map(label, range(0, len(sample), _BATCH))))
        sizes = np.bincount(labels, minlength=groups)
        members = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
        centroids = list(pool.map(split, [rows for rows in members if len(rows)]))

    positive = np.array(_LEVELS[nbits])
    steps = np.arange(256) / 255
    return Codebook(
        centroids=np.concatenate(centroids),
        group_centres=centres[sizes > 0],
        group_offsets=np.cumsum([0, *map(len, centroids)]),
        rotation=rotation,
        levels=np.concatenate([-positive[::-1], positive]).astype(np.float32),
        weights=np.array(
            [
                1.15 - 2.3 * (1 - steps) ** 2,  # finest near 1, where most of them are
                steps * 1.4 / dim**0.5,
            ],
            np.float32,
        ),
    )


def _kmeans(clustering: Clustering, vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` unit centroids, as int8."""
    centroids = clustering.kmeans(vectors, count, seed)
    centroids[~centroids.any(axis=1)] = vectors[0]  # opposite vectors can cancel out
    return np.rint(centroids * ROW_SCALE).astype(np.int8)
