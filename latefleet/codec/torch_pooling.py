"""Pooling in torch, for a GPU, of many passages at once. It differs from the CPU's by rounding."""

import numpy as np
import torch
from torch import Tensor

from latefleet.codec.pooling import pool_windows
from latefleet.codec.torch_codec import to_device

_COSTS = 2**26  # of pairs of vectors, held at once


def pool_passages(vectors: Tensor, lengths: np.ndarray, factor: int) -> Tensor:
    """Unit vectors [n, dim] of passages that have these lengths, pooled, in the same dtype."""
    windows = [each for length in lengths.tolist() for each in pool_windows(length, factor)]
    sizes, counts = np.array(windows, np.int64).reshape(-1, 2).T
    table = np.column_stack((sizes.cumsum() - sizes, sizes, counts.cumsum() - counts, counts))
    pooled = vectors.new_empty((counts.sum(), vectors.shape[1]))
    left = table[np.argsort(-sizes, kind="stable")]
    while len(left):
        width = int(left[0, 1])
        alike = left[: max(1, _COSTS // width**2)]
        alike = alike[alike[:, 1] > width // 4]
        left = left[len(alike) :]
        starts, size, targets, count = to_device(alike, vectors.device).T[..., None]
        places = torch.arange(width, device=vectors.device)
        is_real, rows = places < size, places[: alike[:, 3].max()]
        points = vectors[(starts + places) * is_real].float() * is_real[..., None]
        means = _unit_means(points, _cluster(points, is_real, size - count), rows)
        pooled[(targets + rows)[rows < count]] = means[rows < count].to(pooled.dtype)
    return pooled


def _cluster(points: Tensor, is_real: Tensor, merges: Tensor) -> Tensor:
    """Ward's clusters of points [windows, width, dim], numbered by their first members.

    A merge makes no other merge cheaper. So all pairs that are each other's cheapest can merge in
    one round, and the cheapest `merges` of those are the ones that merging one by one would make.
    """
    sums, sizes = points, is_real.float()
    own = torch.arange(sizes.shape[1], device=sizes.device).expand_as(sizes)
    parents, paid = own, torch.full_like(sizes, torch.inf)
    for _ in range(sizes.shape[1]):
        shares = 1 / sizes.clamp_min(1)
        means = sums * shares[..., None]
        squares = torch.where(sizes > 0, means.square().sum(2), torch.inf)
        costs = (squares[:, :, None] + squares[:, None]).baddbmm_(means, means.mT, alpha=-2)
        costs = costs.minimum(costs.mT).div_(shares[:, :, None] + shares[:, None])
        costs.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        cheapest, partners = costs.min(2)
        if ((paid <= cheapest.amin(1, keepdim=True)).sum(1, keepdim=True) >= merges).all():
            break
        is_mutual = (partners.gather(1, partners) == own) & cheapest.isfinite()
        stays, goes = is_mutual & (own < partners), is_mutual & (own > partners)
        sums = sums + stays[..., None] * sums.take_along_dim(partners[..., None], 1)
        sizes = (sizes + stays * sizes.gather(1, partners)) * ~goes
        parents, paid = partners.where(goes, parents), cheapest.where(goes, paid)
    is_first = paid.argsort(dim=1, stable=True).argsort(1) >= merges
    firsts = own.where(is_first, parents)
    for _ in range(sizes.shape[1].bit_length()):
        firsts = firsts.gather(1, firsts)
    return (is_first.cumsum(1) - 1).gather(1, firsts)


def _unit_means(points: Tensor, clusters: Tensor, numbers: Tensor) -> Tensor:
    members = (clusters[:, None] == numbers[:, None]).float()
    sums, firsts = members @ points, points.take_along_dim(members.argmax(2, keepdim=True), 1)
    lengths = sums.norm(dim=2, keepdim=True)
    return torch.where(lengths > 1e-3, sums / lengths, firsts)  # opposite vectors can cancel out
