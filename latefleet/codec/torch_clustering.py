"""The k-means of codebook training in torch, for a GPU."""

from collections.abc import Callable

import numpy as np
import torch

from latefleet.codec.sampling import ITERATIONS

_SCORES = 2**24  # held at once by each thread


class TorchClustering:
    def __init__(self, device: str) -> None:
        self._device = device

    def kmeans(self, vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
        points = torch.tensor(vectors, device=self._device)
        first = np.random.default_rng(seed).choice(len(vectors), count, replace=False)
        centroids = torch.tensor(vectors[first], device=self._device)
        for _ in range(ITERATIONS):
            scores, labels = _nearest(points, centroids)
            # Unlike index_add_, this adds in one order on a GPU too.
            sums = torch.zeros_like(centroids).index_put_((labels,), points, accumulate=True)
            # A centroid that lost all its points takes over one of those served worst.
            is_empty = ~sums.any(1)
            worst = scores.topk(count, largest=False).indices[is_empty.cumsum(0) - 1]
            sums = torch.where(is_empty[:, None], points[worst], sums)
            centroids = torch.nn.functional.normalize(sums, dim=1)
        return centroids.cpu().numpy()

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        rows = torch.tensor(centres, device=self._device).float()

        def label(vectors: np.ndarray) -> np.ndarray:
            return _nearest(torch.tensor(vectors, device=self._device), rows)[1].cpu().numpy()

        return label


def _nearest(points: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each point's best score, and the row that has it."""
    best = [(run @ rows.T).max(1) for run in points.split(max(1, _SCORES // len(rows)))]
    return torch.cat([run.values for run in best]), torch.cat([run.indices for run in best])
