"""Ranking and selection at fixed shapes: an empty slot holds the ordinal -1."""

from typing import NamedTuple

import torch

from shard_worker.cuda.queries import Queries
from shard_worker.plan import Plan

_MARGIN = 2**-10  # for each query vector: what rounding both factors to half precision can cost


class Ranked(NamedTuple):
    ordinals: torch.Tensor  # int32 [batch, count]
    scores: torch.Tensor  # float32 [batch, count]


class Selected(NamedTuple):
    ordinals: torch.Tensor  # int32 [batch, count]
    vectors: torch.Tensor  # int64 [batch]
    budget_reached: torch.Tensor  # bool [batch]


def keep_best(
    ordinals: torch.Tensor, scores: torch.Tensor, count: int, *, in_order: bool = True
) -> Ranked:
    """The best `count` for each query, with ties by ordinal and empty slots last."""
    scores = scores.float() + 0.0  # which makes -0.0 equal 0.0 in its bits too
    bits = scores.view(torch.int32)
    ordered = bits ^ ((bits >> 31) & (2**31 - 1))  # as integers, in the order of the floats
    keys = ((ordered.long() << 32) - ordinals).masked_fill_(ordinals < 0, -(2**63))
    indices = keys.topk(min(count, keys.shape[1]), sorted=in_order).indices
    return Ranked(ordinals.gather(1, indices), scores.gather(1, indices))


def select(survivors: Ranked, lengths: torch.Tensor, queries: Queries, plan: Plan) -> Selected:
    """Takes the survivors near or above the k-th estimate, until the vector budget runs out."""
    ordinals, estimates = (column[:, : plan.max_ndocs] for column in survivors)
    ranks = torch.arange(ordinals.shape[1], device=ordinals.device)
    least = estimates[:, : plan.k][:, -1:] - _MARGIN * queries.counts * queries.norms
    wanted = (ordinals >= 0) & ((ranks < plan.min_ndocs) | (estimates >= least))
    sizes = lengths[ordinals.clamp_min(0).long()] * wanted
    charged = sizes.clamp_max(plan.max_charge).cumsum(1)
    taken = wanted & ((ranks < plan.k) | (charged <= plan.max_vectors))
    chosen = ordinals.masked_fill(~taken, -1)
    return Selected(chosen, (sizes * taken).sum(1), (wanted != taken).any(1))
