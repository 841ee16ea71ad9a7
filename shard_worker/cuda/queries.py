"""A batch of queries as the kernels read it: in blocks of 32 vectors, one in each lane."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

LANES = 32
QUERY_SCALE = 256  # keeps the low halves clear of half precision's smallest numbers


class Block(NamedTuple):
    """Rotated, and scaled so that a query's longest vector has length QUERY_SCALE."""

    high: torch.Tensor  # float16 [batch, LANES, padded]
    low: torch.Tensor  # float16, what rounding to `high` lost
    live: torch.Tensor  # bool [batch, LANES]: not padding, nor a zero vector


class Queries(NamedTuple):
    blocks: list[Block]
    norms: torch.Tensor  # float32 [batch, 1]: of the longest vector
    counts: torch.Tensor  # int64 [batch, 1]: live vectors


def count_blocks(query: np.ndarray) -> int:
    return -(-len(query) // LANES)


def rotate(queries: Sequence[np.ndarray], batch: int, rotation: torch.Tensor) -> torch.Tensor:
    """float64 [batch, blocks * LANES, padded] on the device, filled out with zeros.

    Never part of a CUDA graph: dropping one graph frees the cuBLAS memory that the others use.
    """
    lanes = max(map(count_blocks, queries)) * LANES
    stacked = np.zeros((batch, lanes, queries[0].shape[1]), np.float32)
    for row, query in enumerate(queries):
        stacked[row, : len(query)] = query
    # In float64, which no TF32 setting touches and no finite float32 overflows.
    return torch.from_numpy(stacked).to(rotation.device).double() @ rotation


def prepare(rotated: torch.Tensor) -> Queries:
    lengths = torch.linalg.vector_norm(rotated, dim=2)
    norms = lengths.amax(1, keepdim=True).clamp_min(1e-38)
    scaled = (rotated * (QUERY_SCALE / norms)[:, :, None]).float()
    scaled = scaled.unflatten(1, (-1, LANES)).transpose(0, 1).contiguous()
    high = scaled.half()
    low = (scaled - high).half()
    live = lengths > 0
    blocks = [Block(*tensors) for tensors in zip(high, low, live.split(LANES, 1), strict=True)]
    return Queries(blocks, norms.float(), live.sum(1, keepdim=True))
