"""Compression and k-means in torch, for a GPU. Compression differs from the CPU's by rounding."""

from collections.abc import Callable

import numpy as np
import torch

from latefleet.codec.assignment import GROUPS_SEARCHED
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.codec.sampling import ITERATIONS
from latefleet.simd.dots import ROW_SCALE

_BATCH = 2**13
_TILE = 32  # centroids of one group that are scored against a vector at once
_SCORES = 2**24  # k-means scores that each thread holds at once
_GATHERED = 2**27  # centroid components held at once


class TorchCodec:
    def __init__(self, codebook: Codebook, device: str) -> None:
        def put(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(np.ascontiguousarray(array), device=device)

        self._codebook, self._device = codebook, device
        self._rotation, self._centroids = put(codebook.rotation), put(codebook.fine_centroids())
        self._levels, self._weights = put(codebook.levels), put(codebook.weights)
        self._centres = put(codebook.group_centres).float()

        offsets = put(codebook.group_offsets)
        self._tile_counts = (offsets.diff() + _TILE - 1) // _TILE
        self._first_tiles = self._tile_counts.cumsum(0) - self._tile_counts
        groups, places = _spread(self._tile_counts)
        members = (offsets[groups] + places * _TILE)[:, None] + torch.arange(_TILE, device=device)
        # [tiles, _TILE]: a group's last tile is filled out with its last centroid.
        self._members = members.minimum(offsets[groups + 1, None] - 1)
        self._tiles = self._centroids[self._members].half()

    def compress(self, vectors: np.ndarray) -> Compressed:
        """Unit vectors [n, dim], float16 or float32."""
        out = self._codebook.allocate(len(vectors))
        for start in range(0, len(vectors), _BATCH):
            rows = slice(start, start + _BATCH)
            rotated = torch.tensor(vectors[rows], device=self._device).float() @ self._rotation
            codes = self._assign(rotated)
            for column, values in zip(out, (codes, *self._quantise(rotated, codes)), strict=True):
                column[rows] = values.cpu().numpy()
        return out

    def _assign(self, rotated: torch.Tensor) -> torch.Tensor:
        """The best centroid in each vector's nearest groups, where a CPU's probe will look."""
        depth = min(GROUPS_SEARCHED, len(self._centres))
        groups = (rotated @ self._centres.T).topk(depth).indices.flatten()
        visits, places = _spread(self._tile_counts[groups])
        all_tiles, all_owners = self._first_tiles[groups[visits]] + places, visits // depth
        halves, step = rotated.half(), max(1, _GATHERED // self._tiles[0].numel())
        best = torch.full_like(groups[::depth], -(2**63))
        for tiles, owners in zip(all_tiles.split(step), all_owners.split(step), strict=True):
            scores, winners = self._tiles[tiles].bmm(halves[owners, :, None])[..., 0].max(1)
            # Score and code in one key, so that one maximum finds both.
            keys = (scores.float() * 2**16).long() * 2**32 + self._members[tiles, winners]
            best.scatter_reduce_(0, owners, keys, "amax")
        return best & (2**32 - 1)

    def _quantise(
        self, rotated: torch.Tensor, codes: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the residuals."""
        dim, nbits, width = self._codebook.dim, self._codebook.nbits, self._codebook.residual_bytes
        centroids = self._centroids[codes].float() / ROW_SCALE
        cc = _dots(centroids, centroids)
        along = _dots(centroids, rotated) / cc
        residuals = rotated - along * centroids
        spread = (_dots(residuals, residuals) / dim).sqrt()
        buckets = _closest(self._levels, residuals / spread.clamp_min(1e-30))

        planes = torch.nn.functional.pad(buckets, (0, width * 8 // nbits - dim))
        shifts = torch.arange(0, 8, nbits, device=codes.device)[:, None]
        packed = (planes.unflatten(1, (-1, width)) << shifts).sum(1)

        # The weights keep the vector's part along its centroid, and its length.
        decoded = self._levels[buckets]
        cl, ll = _dots(centroids, decoded), _dots(decoded, decoded)
        across = ll - cl * cl / cc
        weight = torch.where(across > 1e-3 * ll, spread * (dim / across).sqrt(), 0)
        of_residual = _closest(self._weights[1], weight)
        of_centroid = _closest(self._weights[0], along - self._weights[1][of_residual] * cl / cc)
        return torch.cat([of_centroid, of_residual], 1).byte(), packed.byte()


def _spread(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For runs of these lengths, end to end: each element's run, and its place in that run."""
    runs = torch.repeat_interleave(counts)
    return runs, torch.arange(len(runs), device=runs.device) - (counts.cumsum(0) - counts)[runs]


def _dots(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(1, keepdim=True)


def _closest(table: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Positions in an ascending table."""
    return torch.bucketize(values, (table[:-1] + table[1:]) / 2)


class TorchClustering:
    def __init__(self, device: str) -> None:
        self._device = device

    def kmeans(self, vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
        points = torch.tensor(vectors, device=self._device)
        first = np.random.default_rng(seed).choice(len(vectors), count, replace=False)
        centroids = torch.tensor(vectors[first], device=self._device)
        for _ in range(ITERATIONS):
            scores, labels = _best_rows(points, centroids)
            # Unlike index_add_, this adds in one order on a GPU too.
            sums = torch.zeros_like(centroids).index_put_((labels,), points, accumulate=True)
            # An empty centroid moves to one of the points that are farthest from their centroids.
            is_empty = ~sums.any(1)
            worst = scores.topk(count, largest=False).indices[is_empty.cumsum(0) - 1]
            sums = torch.where(is_empty[:, None], points[worst], sums)
            centroids = torch.nn.functional.normalize(sums, dim=1)
        return centroids.cpu().numpy()

    def nearest(self, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        rows = torch.tensor(centres, device=self._device).float()

        def label(vectors: np.ndarray) -> np.ndarray:
            return _best_rows(torch.tensor(vectors, device=self._device), rows)[1].cpu().numpy()

        return label


def _best_rows(points: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each point's best score, and the row that has it."""
    best = [(run @ rows.T).max(1) for run in points.split(max(1, _SCORES // len(rows)))]
    return torch.cat([run.values for run in best]), torch.cat([run.indices for run in best])
