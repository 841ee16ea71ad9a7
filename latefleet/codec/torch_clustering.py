"""k-means in torch, for a GPU. It clusters many groups at once, since each is too small alone."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from latefleet.codec.sampling import ITERATIONS
from latefleet.codec.torch_codec import to_device

_SCORES = 2**26  # that each thread holds at once, and as many components of points


class TorchClustering:
    groups_at_once = 2**10

    def __init__(self, rotation: np.ndarray, device: str) -> None:
        self._rotation, self._device = rotation, device

    def kmeans(
        self, groups: Sequence[np.ndarray], counts: Sequence[int], seed: int, threads: int
    ) -> list[np.ndarray]:
        left = sorted(range(len(groups)), key=lambda at: -len(groups[at]))
        found: dict[int, np.ndarray] = {}
        while left:
            values = len(groups[left[0]]) * max(counts[left[0]], len(self._rotation))
            alike, left = left[: (step := max(1, _SCORES // values))], left[step:]
            padded = self._kmeans([groups[at] for at in alike], [counts[at] for at in alike], seed)
            found |= {at: each[: counts[at]] for at, each in zip(alike, padded, strict=True)}
        return [found[at] for at in range(len(groups))]

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        def label(vectors: np.ndarray) -> np.ndarray:
            columns = to_device(centres, self._device).float().T
            runs = self._rotated(vectors).split(max(1, _SCORES // len(centres)))
            return torch.cat([(run @ columns).argmax(1) for run in runs]).cpu().numpy()

        return label

    def _kmeans(self, groups: list[np.ndarray], counts: list[int], seed: int) -> np.ndarray:
        """float32 [groups, most counts, dim]."""
        sizes, random = np.array(list(map(len, groups))), np.random.default_rng(seed)
        firsts = np.zeros((len(groups), max(counts)), np.int64)
        for at, wanted in enumerate(counts):
            firsts[at, :wanted] = random.choice(sizes[at], wanted, replace=False)
        table = np.column_stack((sizes.cumsum() - sizes, sizes, counts))
        starts, size, count = to_device(table, self._device).T[..., None]
        places = torch.arange(sizes.max(), device=self._device)
        is_real, is_wanted = places < size, places[: max(counts)] < count
        points = self._rotated(np.concatenate(groups))[(starts + places) * is_real]
        points *= is_real[..., None]
        centroids = _rows(points, to_device(firsts, self._device))
        for _ in range(ITERATIONS):
            scores, sums = _assign(points, centroids, is_wanted)
            # An empty centroid moves to one of the points that are farthest from their centroids.
            is_empty = ~sums.any(2)
            worst = scores.where(is_real, torch.inf).argsort(dim=1, stable=True)
            spare = _rows(points, worst.gather(1, (is_empty.cumsum(1) - 1).clamp_min(0)))
            centroids = torch.nn.functional.normalize(spare.where(is_empty[..., None], sums), dim=2)
        return centroids.cpu().numpy()

    def _rotated(self, vectors: np.ndarray) -> Tensor:
        return to_device(vectors, self._device).float() @ to_device(self._rotation, self._device)


def _assign(points: Tensor, centroids: Tensor, is_wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's best score, and the sum of each centroid's points."""
    scores, sums = [], torch.zeros_like(centroids)
    numbers = torch.arange(centroids.shape[1], device=sums.device)
    barred = torch.where(is_wanted, 0, -torch.inf)[:, None]
    for run in points.split(max(1, _SCORES // is_wanted.numel()), 1):
        best, labels = barred.baddbmm(run, centroids.mT).max(2)
        # Unlike index_add_, a product adds in one order on a GPU too.
        sums.baddbmm_((labels[:, None] == numbers[:, None]).float(), run)
        scores.append(best)
    return torch.cat(scores, 1), sums


def _rows(points: Tensor, places: Tensor) -> Tensor:
    return points.take_along_dim(places[..., None], 1)
