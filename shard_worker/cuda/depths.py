"""What a plan asks of each query of a batch, as numbers that the kernels read."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from shard_worker.cuda.kernels.queries import LANES
from shard_worker.plan import DISTINCT_CELLS, Plan

MAX_CELLS = 4096  # for each query vector; the probe sorts them in quadratic time


class Depths(NamedTuple):
    """int64 [batch] each. A query that only fills out the batch has zeros."""

    first: torch.Tensor  # of its vectors, among the batch's
    tokens: torch.Tensor
    mask: torch.Tensor  # its address, or 0
    given: torch.Tensor  # how many documents the caller chose, if it did
    k: torch.Tensor
    ncells: torch.Tensor
    threshold: torch.Tensor  # the bits of a float64
    examined: torch.Tensor  # candidates that get a centroid score
    estimated: torch.Tensor  # how many of those usually get an estimate
    max_estimated: torch.Tensor  # and how many do, if the query opens less than
    usual_cells: torch.Tensor  # this many cells for every LANES vectors
    min_ndocs: torch.Tensor
    max_ndocs: torch.Tensor
    max_vectors: torch.Tensor
    max_charge: torch.Tensor


FIRST, TOKENS, MASK, GIVEN, K, NCELLS = range(6)


def prune_depths(plan: Plan) -> tuple[int, int]:
    """How many candidates get a centroid score, and how many of those usually get an estimate."""
    return 2 * plan.max_pruned, (plan.min_pruned + plan.max_pruned) // 2


@lru_cache(maxsize=256)
def depths_of(plan: Plan) -> np.ndarray:
    """int64 [fields, 1]. Those before `k` are not the plan's, and are 0."""
    plan = plan._replace(ncells=min(plan.ncells, MAX_CELLS))
    probe = plan.k, plan.ncells, int(np.float64(plan.threshold).view(np.int64))
    prune = *prune_depths(plan), plan.max_pruned, ceil(DISTINCT_CELLS * plan.ncells * LANES)
    select = plan.min_ndocs, plan.max_ndocs, plan.max_vectors, plan.max_charge
    return np.array([*[0] * K, *probe, *prune, *select], np.int64)[:, None]
