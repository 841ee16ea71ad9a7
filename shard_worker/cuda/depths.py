"""What a plan asks of each query of a batch, as numbers that the kernels read."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from shard_worker.plan import Plan

MAX_CELLS = 4096  # for each query vector; the probe sorts them in quadratic time
USUAL_CELLS = 511  # the most that the graphs have room for
_ROUNDS = 4
_MORE_CELLS, _MORE_ESTIMATES = 3, 4  # times as many, in each further round
_FEWEST_CELLS = 64
_FEWEST_VECTORS = 2**18  # estimating these takes about as long as the probe and the gather


class Depths(NamedTuple):
    """int64 [batch] each. A query that only fills out the batch has zeros."""

    first: torch.Tensor  # of its vectors, among the batch's
    tokens: torch.Tensor
    mask: torch.Tensor  # its address, or 0
    given: torch.Tensor  # how many documents the caller chose, if it did
    k: torch.Tensor
    ncells: torch.Tensor
    threshold: torch.Tensor  # the bits of a float64
    estimated: torch.Tensor  # candidates that get an estimate
    min_ndocs: torch.Tensor
    max_ndocs: torch.Tensor
    max_vectors: torch.Tensor
    max_charge: torch.Tensor


FIRST, TOKENS, MASK, GIVEN, K = range(5)


class Round(NamedTuple):
    ncells: int  # 0 if all documents get an estimate
    estimated: int


@lru_cache(maxsize=256)
def rounds_of(plan: Plan, documents: int, vectors: int) -> tuple[Round, ...]:
    """A query goes on to the next while its hits are ones that the gather ranked low."""
    ncells, estimated = min(plan.ncells, MAX_CELLS), 2 * plan.max_pruned
    if not plan.adaptive:
        return (Round(ncells, estimated),)
    ncells = max(ncells, _FEWEST_CELLS)
    estimated = max(estimated, _FEWEST_VECTORS * documents // max(1, vectors))
    rounds: list[Round] = []
    for _ in range(_ROUNDS):
        if 2 * estimated >= documents:
            return (*rounds, Round(0, documents))
        rounds.append(Round(ncells, estimated))
        ncells = max(ncells, min(_MORE_CELLS * ncells, USUAL_CELLS))
        estimated *= _MORE_ESTIMATES
    return tuple(rounds)


@lru_cache(maxsize=256)
def depths_of(plan: Plan, round_: Round) -> np.ndarray:
    """int64 [fields, 1]. Those before `k` are not the plan's, and are 0."""
    threshold = int(np.float64(plan.threshold).view(np.int64))
    select = plan.min_ndocs, plan.max_ndocs, plan.max_vectors, plan.max_charge
    own = plan.k, round_.ncells, threshold, round_.estimated, *select
    return np.array([*[0] * K, *own], np.int64)[:, None]
