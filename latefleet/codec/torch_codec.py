"""Compression in torch, for a GPU. It differs from the CPU's by rounding."""

import numpy as np
import torch

from latefleet.codec.assignment import GROUPS_SEARCHED
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.simd.dots import ROW_SCALE

_BATCH = 2**17
_TILE = 64  # this many of a group's centroids are scored against as many vectors at once
_SCORES = 2**27  # held at once, and as many components of the vectors that give them


def to_device(values: np.ndarray | torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """Queues the copy, through pinned memory, and does not wait for the GPU."""
    if isinstance(values, torch.Tensor):
        return values
    kind = getattr(torch, values.dtype.name)
    staged = torch.empty(values.shape, dtype=kind, pin_memory=torch.device(device).type == "cuda")
    staged.numpy()[...] = values
    return staged.to(device, non_blocking=True)


class TorchCodec:
    def __init__(self, codebook: Codebook, device: str) -> None:
        def put(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(np.ascontiguousarray(array), device=device)

        self._codebook, self._device = codebook, device
        self._rotation, self._centroids = put(codebook.rotation), put(codebook.fine_centroids())
        self._levels, self._weights = put(codebook.levels), put(codebook.weights)
        self._centres = put(codebook.group_centres).half()
        groups, self._members = _tiles(put(codebook.group_offsets))
        self._tile_offsets = _offsets(groups, len(self._centres))
        self._tiles = self._centroids[self._members].half()

    def compress(self, vectors: np.ndarray | torch.Tensor) -> Compressed:
        """Unit vectors [n, dim], float16 or float32."""
        out = self._codebook.allocate(len(vectors))
        for start in range(0, len(vectors), _BATCH):
            rows = slice(start, start + _BATCH)
            rotated = to_device(vectors[rows], self._device).float() @ self._rotation
            codes = self._assign(rotated.half())
            for column, values in zip(out, (codes, *self._quantise(rotated, codes)), strict=True):
                column[rows] = values.cpu().numpy()
        return out

    def _assign(self, rotated: torch.Tensor) -> torch.Tensor:
        """The best centroid in each vector's nearest groups, where a CPU's probe will look.

        The vectors that visit a group form tiles too, and each meets every tile of its centroids.
        """
        nearest = [self._nearest(run) for run in rotated.split(_SCORES // len(self._centres) + 1)]
        visited, visits = torch.cat(nearest).flatten().sort(stable=True)
        groups, places = _tiles(_offsets(visited, len(self._centres)))
        visitors = visits[places] // nearest[0].shape[1]
        meeting, met = _spread(self._tile_offsets.diff()[groups])
        met += self._tile_offsets[groups[meeting]]
        best = torch.full((len(rotated),), -(2**63), device=rotated.device)
        step = _SCORES // self._tiles[0].numel() + 1
        for owners, tiles in zip(visitors[meeting].split(step), met.split(step), strict=True):
            scores, winners = rotated[owners].bmm(self._tiles[tiles].mT).max(2)
            # Score and code in one key, so that one maximum finds both.
            keys = (scores.float() * 2**16).long() * 2**32 + self._members[tiles].gather(1, winners)
            best.scatter_reduce_(0, owners.flatten(), keys.flatten(), "amax")
        return best & (2**32 - 1)

    def _nearest(self, rotated: torch.Tensor) -> torch.Tensor:
        """Each vector's nearest groups. Unlike topk, argmax always breaks a tie in the same way."""
        scores, groups = rotated @ self._centres.T, []
        for _ in range(min(GROUPS_SEARCHED, len(self._centres))):
            groups.append(scores.argmax(1, keepdim=True))
            scores.scatter_(1, groups[-1], -torch.inf)
        return torch.cat(groups, 1)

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


def _offsets(groups: torch.Tensor, count: int) -> torch.Tensor:
    """The bounds of each of `count` groups, in an ascending list of their numbers."""
    return torch.searchsorted(groups, torch.arange(count + 1, device=groups.device))


def _tiles(offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Cuts groups into tiles. Returns each tile's group, and its members [tiles, _TILE].

    A group's last tile is filled out with its last member.
    """
    groups, places = _spread((offsets.diff() + _TILE - 1) // _TILE)
    members = (offsets[groups] + places * _TILE)[:, None] + torch.arange(
        _TILE, device=groups.device
    )
    return groups, members.minimum(offsets[groups + 1, None] - 1)


def _spread(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For runs of these lengths, end to end: each element's run, and its place in that run."""
    runs = torch.repeat_interleave(counts)
    return runs, torch.arange(len(runs), device=runs.device) - (counts.cumsum(0) - counts)[runs]


def _dots(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(1, keepdim=True)


def _closest(table: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Positions in an ascending table."""
    return torch.bucketize(values, (table[:-1] + table[1:]) / 2)
