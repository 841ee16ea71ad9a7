"""Trains a codebook: k-means for coarse groups, then again inside each group."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from latefleet.codec import sampling
from latefleet.codec.assignment import MAX_GROUP_SIZE, Assigner
from latefleet.codec.codebook import Codebook
from latefleet.simd.dots import ROW_SCALE, TILE
from latefleet.simd.rotation import Rotation, to_float32

Result = TypeVar("Result")
_BATCH = 2**15
# The positive levels of the least-squares quantiser of a unit Gaussian (Lloyd-Max), which is what
# a rotated residual's components are close to.
_LEVELS = {
    1: [0.7979],
    2: [0.4528, 1.5104],
    4: [0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326],
}


class Clustering(Protocol):
    """The arithmetic of training, on vectors [n, dim] that it rotates. Called from many threads."""

    groups_at_once: int  # the most that are worth passing to `kmeans`

    def kmeans(
        self, groups: Sequence[np.ndarray], counts: Sequence[int], seed: int, threads: int
    ) -> list[np.ndarray]:
        """For each group of vectors, float32 [count, dim] of length 1."""

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A function from vectors to the position of each one's best int8 centre."""


class CpuClustering:
    groups_at_once = 1

    def __init__(self, rotation: np.ndarray) -> None:
        self._rotate = Rotation(rotation)

    def kmeans(
        self, groups: Sequence[np.ndarray], counts: Sequence[int], seed: int, threads: int
    ) -> list[np.ndarray]:
        import faiss

        faiss.omp_set_num_threads(threads)
        found = []
        for rotated, count in zip(map(self._rotate, groups), counts, strict=True):
            kmeans = faiss.Kmeans(
                rotated.shape[1],
                count,
                niter=sampling.ITERATIONS,
                spherical=True,
                seed=seed % 2**31,
                min_points_per_centroid=1,
            )
            kmeans.train(rotated)
            found.append(centroids := np.asarray(kmeans.centroids))
            centroids[~centroids.any(axis=1)] = rotated[0]  # opposite vectors can cancel out
        return found

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        assigner = Assigner(centres, centres[:1], np.array([0, len(centres)]))
        return lambda vectors: assigner(self._rotate(vectors))


class CodebookTrainer:
    """The steps of training on a sample of `shape`. Any split among workers gives one result."""

    def __init__(
        self,
        shape: tuple[int, ...],
        total_vectors: int,
        nbits: int,
        seed: int,
        device: str = "cpu",
    ) -> None:
        """`device` is cpu for the CPU kernels, and any other is a device of torch."""
        self._size, self._dim = shape
        self._nbits, self._seed, self._device = nbits, seed, device
        self._wanted = min(sampling.centroid_count(total_vectors), self._size)
        self.groups = sampling.group_count(self._wanted)
        self._picks = sampling.pick_count(self._size, total_vectors)
        self._random = np.random.default_rng(seed)
        square = self._random.standard_normal((self._dim, self._dim))
        self._rotation = np.linalg.qr(square)[0].astype(np.float32)
        self._rotate = Rotation(self._rotation)
        self._clustering: Clustering = CpuClustering(self._rotation)
        if device != "cpu":
            from latefleet.codec.torch_clustering import TorchClustering

            self._clustering = TorchClustering(self._rotation, device)

    @property
    def rounds(self) -> int:
        return sampling.group_rounds(self._picks, self._device)

    def picks(self) -> np.ndarray:
        """The subsample that trains the group centres, as ascending rows of the sample."""
        return np.sort(deepcopy(self._random).choice(self._size, self._picks, replace=False))

    def first_centres(self, picked: np.ndarray, threads: int) -> np.ndarray:
        """The initial group centres. They are final after `rounds` calls of `moved`."""
        if not self.rounds:
            return self._kmeans([picked], [self.groups], threads)
        rows = np.random.default_rng(self._seed).choice(len(picked), self.groups, replace=False)
        return self._as_centres(to_float32(picked[rows]))

    def labels(self, vectors: np.ndarray, centres: np.ndarray, threads: int) -> np.ndarray:
        nearest = self._clustering.nearest(centres)

        def label(start: int) -> np.ndarray:
            return nearest(vectors[start : start + _BATCH]).astype(np.uint16)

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
        step = self._clustering.groups_at_once

        def split_some(first: int) -> tuple[np.ndarray, list[int]]:
            some = [members(group) for group in range(first, min(first + step, groups))]
            counts = [self._centroids_for(len(vectors)) for vectors in some]
            return self._kmeans([*filter(len, some)], [*filter(None, counts)], 1), counts

        parts = _map(split_some, range(0, groups, step), threads)
        centroids = np.concatenate(
            [np.empty((0, self._dim), np.int8), *(each for each, _ in parts)]
        )
        return centroids, np.array([count for _, counts in parts for count in counts], np.int64)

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

    def _centroids_for(self, size: int) -> int:
        # A multiple of TILE, since the search kernel scores TILE centroids at a time.
        count = max(1, round(self._wanted * size / self._size / TILE)) * TILE
        return min(count, size, self._wanted, MAX_GROUP_SIZE)

    def _kmeans(self, groups: list[np.ndarray], counts: list[int], threads: int) -> np.ndarray:
        """The groups' unit centroids, rotated, as int8."""
        found = self._clustering.kmeans(groups, counts, self._seed, threads)
        centroids = np.concatenate([np.empty((0, self._dim), np.float32), *found])
        return np.rint(centroids * ROW_SCALE).astype(np.int8)


def train_codebook(
    sample: np.ndarray,
    total_vectors: int,
    nbits: int,
    seed: int,
    threads: int,
    device: str = "cpu",
) -> Codebook:
    """`sample` is unit vectors [n, dim]. It may be mapped: only slices of it are held."""
    if not len(sample):
        sample = np.eye(1, sample.shape[1], dtype=np.float32)
    trainer = CodebookTrainer(sample.shape, total_vectors, nbits, seed, device)
    picked = sample[trainer.picks()]
    centres = trainer.first_centres(picked, threads)
    for _ in range(trainer.rounds):
        centres = trainer.moved(centres, picked, trainer.labels(picked, centres, threads))
    order, bounds = trainer.by_group(trainer.labels(sample, centres, threads))

    def members(group: int) -> np.ndarray:
        return sample[order[bounds[group] : bounds[group + 1]]]

    return trainer.codebook(centres, *trainer.split(members, trainer.groups, threads))


def _map(function: Callable[[int], Result], over: range, threads: int) -> list[Result]:
    if threads == 1:
        return list(map(function, over))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, over))
