"""Trains a codebook: k-means for coarse groups, then again inside each group."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import pairwise
from typing import Protocol

import faiss
import numpy as np

from latefleet.codec import sampling
from latefleet.codec.assignment import MAX_GROUP_SIZE, Assigner
from latefleet.codec.codebook import Codebook
from latefleet.simd.dots import ROW_SCALE, TILE
from latefleet.simd.rotation import Rotation, to_float32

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
            niter=sampling.ITERATIONS,
            spherical=True,
            seed=seed % 2**31,
            min_points_per_centroid=1,
        )
        kmeans.train(vectors)
        return np.asarray(kmeans.centroids)

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return Assigner(centres, centres[:1], np.array([0, len(centres)]))


class CodebookTrainer:
    """The steps of training on a sample of `shape`. Any split among workers gives one result."""

    def __init__(
        self,
        shape: tuple[int, ...],
        total_vectors: int,
        nbits: int,
        seed: int,
        clustering: Clustering | None = None,
    ) -> None:
        self._size, self._dim = shape
        self._nbits, self._seed, self._clustering = nbits, seed, clustering or CpuClustering()
        self._wanted = min(sampling.centroid_count(total_vectors), self._size)
        self.groups = sampling.group_count(self._wanted)
        self._picks = sampling.pick_count(self._size, total_vectors)
        self.rounds = sampling.group_rounds(self._picks)
        self._random = np.random.default_rng(seed)
        square = self._random.standard_normal((self._dim, self._dim))
        self._rotation = np.linalg.qr(square)[0].astype(np.float32)
        self._rotate = Rotation(self._rotation)

    def picks(self) -> np.ndarray:
        """The subsample that trains the group centres, as ascending rows of the sample."""
        return np.sort(deepcopy(self._random).choice(self._size, self._picks, replace=False))

    def first_centres(self, picked: np.ndarray, threads: int) -> np.ndarray:
        """The initial group centres. They are final after `rounds` calls of `moved`."""
        if not self.rounds:
            return self._kmeans(picked, self.groups, threads)
        rows = np.random.default_rng(self._seed).choice(len(picked), self.groups, replace=False)
        return self._as_centres(to_float32(picked[rows]))

    def labels(self, vectors: np.ndarray, centres: np.ndarray, threads: int) -> np.ndarray:
        nearest = self._clustering.nearest(centres)

        def label(start: int) -> np.ndarray:
            return nearest(self._rotate(vectors[start : start + _BATCH])).astype(np.uint16)

        batches = _map(label, range(0, len(vectors), _BATCH), threads)
        return np.concatenate([np.empty(0, np.uint16), *batches])

    def moved(self, centres: np.ndarray, picked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """One k-means update: each centre moves to the mean of its vectors, if it has any."""
        order, bounds = self.by_group(labels)
        members = (to_float32(picked[order[start:stop]]) for start, stop in pairwise(bounds))
        sums = np.stack([each.sum(0) for each in members])
        has_mean, centres = sums.any(1), centres.copy()
        centres[has_mean] = self._as_centres(sums[has_mean])
        return centres

    def by_group(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The order that sorts vectors by group, and each group's bounds in it."""
        sizes = np.bincount(labels, minlength=self.groups)
        return np.argsort(labels, kind="stable"), np.cumulative_sum(sizes, include_initial=True)

    def split(
        self, members: Callable[[int], np.ndarray], groups: int, threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs k-means on each group's `members`. Returns the centroids, and each group's count."""
        none = np.empty((0, self._dim), np.int8)

        def split_one(group: int) -> np.ndarray:
            vectors = members(group)
            # A multiple of TILE, since the search kernel scores TILE centroids at a time.
            count = max(1, round(self._wanted * len(vectors) / self._size / TILE)) * TILE
            count = min(count, len(vectors), self._wanted, MAX_GROUP_SIZE)
            return self._kmeans(vectors, count, 1) if count else none

        centroids = _map(split_one, range(groups), threads)
        return np.concatenate([none, *centroids]), np.array(list(map(len, centroids)), np.int64)

    def codebook(self, centres: np.ndarray, centroids: np.ndarray, counts: np.ndarray) -> Codebook:
        positive = np.array(_LEVELS[self._nbits])
        steps = np.arange(256) / 255
        return Codebook(
            centroids=centroids,
            group_centres=centres[counts > 0],
            group_offsets=np.cumulative_sum(counts[counts > 0], include_initial=True),
            rotation=self._rotation,
            levels=np.concatenate([-positive[::-1], positive]).astype(np.float32),
            weights=np.array(
                [
                    1.15 - 2.3 * (1 - steps) ** 2,  # finest near 1, where most of them are
                    steps * 1.4 / self._dim**0.5,
                ],
                np.float32,
            ),
        )

    def _as_centres(self, directions: np.ndarray) -> np.ndarray:
        units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return np.rint(self._rotate(units) * ROW_SCALE).astype(np.int8)

    def _kmeans(self, vectors: np.ndarray, count: int, threads: int) -> np.ndarray:
        """`count` unit centroids, rotated, as int8."""
        faiss.omp_set_num_threads(threads)
        rotated = self._rotate(vectors)
        centroids = self._clustering.kmeans(rotated, count, self._seed)
        centroids[~centroids.any(axis=1)] = rotated[0]  # opposite vectors can cancel out
        return np.rint(centroids * ROW_SCALE).astype(np.int8)


def train_codebook(
    sample: np.ndarray,
    total_vectors: int,
    nbits: int,
    seed: int,
    threads: int,
    clustering: Clustering | None = None,
) -> Codebook:
    """`sample` is unit vectors [n, dim]. It may be mapped: only slices of it are held."""
    if not len(sample):
        sample = np.eye(1, sample.shape[1], dtype=np.float32)
    trainer = CodebookTrainer(sample.shape, total_vectors, nbits, seed, clustering)
    picked = sample[trainer.picks()]
    centres = trainer.first_centres(picked, threads)
    for _ in range(trainer.rounds):
        centres = trainer.moved(centres, picked, trainer.labels(picked, centres, threads))
    order, bounds = trainer.by_group(trainer.labels(sample, centres, threads))

    def members(group: int) -> np.ndarray:
        return sample[order[bounds[group] : bounds[group + 1]]]

    return trainer.codebook(centres, *trainer.split(members, trainer.groups, threads))


def _map(function: Callable[[int], np.ndarray], over: range, threads: int) -> list[np.ndarray]:
    if threads == 1:
        return list(map(function, over))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, over))
