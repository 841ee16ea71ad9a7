"""Probe: every centroid's score on tensor cores, then each query vector's best cells."""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from latefleet.simd.dots import ROW_SCALE
from shard_worker.cuda.queries import LANES, QUERY_SCALE, Block

TABLE_SCALE = 2**14  # a table entry is a score over the query's norm, times this
NO_SCORE = tl.constexpr(-(2**15))
RUN = 32  # consecutive centroids that share one maximum, their peak
_ROWS = 256  # centroids that one Triton program scores


class Scores(NamedTuple):
    table: torch.Tensor  # int16 [batch, rows, LANES]; rows past the centroids hold NO_SCORE
    peaks: torch.Tensor  # int16 [batch, LANES, rows / RUN]: the best of each run


class OpenedCells(NamedTuple):
    cells: torch.Tensor  # int64 [batch, LANES, ncells]; an unused lane has the empty last cell
    gains: torch.Tensor  # int32, at least 1: how far above the best cell left closed


def score_centroids(centroids: torch.Tensor, block: Block) -> Scores:
    batch, (ncentroids, padded) = len(block.high), centroids.shape
    programs = triton.cdiv(ncentroids, _ROWS)
    table = centroids.new_empty((batch, programs * _ROWS, LANES), dtype=torch.int16)
    peaks = table.new_empty((batch, LANES, programs * _ROWS // RUN))
    # Queries vary fastest, so that a batch reads each centroid from memory once.
    _score_centroids[batch, programs](
        centroids,
        block.high,
        table,
        peaks,
        ncentroids,
        SCALE=TABLE_SCALE / (QUERY_SCALE * ROW_SCALE),
        PADDED=padded,
        STEP=gcd(padded, 64),
        ROWS=_ROWS,
        RUN=RUN,
        LANES=LANES,
        num_warps=8,
    )
    return Scores(table, peaks)


def open_cells(scores: Scores, block: Block, ncentroids: int, ncells: int) -> OpenedCells:
    """A lane's best n cells lie in its n runs with the highest peaks, so only those are ranked."""
    ranked = min(ncells + 1, ncentroids)
    runs = scores.peaks.topk(min(ranked, scores.peaks.shape[2]), sorted=False).indices
    by_lane = scores.table.unflatten(1, (-1, RUN)).permute(0, 3, 1, 2)
    members = by_lane.gather(2, runs[..., None].expand(-1, -1, -1, RUN))
    values, indices = members.flatten(2).topk(ranked)
    values, indices = values.int(), indices[..., :ncells]
    cells = runs.gather(2, indices // RUN) * RUN + indices % RUN
    gains = values[..., :ncells] - values[..., -1:] + 1
    return OpenedCells(cells.masked_fill(~block.live[..., None], ncentroids), gains)


@triton.jit(do_not_specialize=["ncentroids"])
def _score_centroids(
    centroids: tl.tensor,
    queries: tl.tensor,
    table: tl.tensor,
    peaks: tl.tensor,
    ncentroids: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = query * LANES + tl.arange(0, LANES)[None, :]
    sums = tl.full((ROWS, LANES), 0, tl.float32)
    for first in range(0, PADDED, STEP):
        dims = first + tl.arange(0, STEP)
        left = tl.load(centroids + rows * PADDED + dims[None, :], rows < ncentroids, 0)
        sums = tl.dot(left.to(tl.float16), tl.load(queries + lanes * PADDED + dims[:, None]), sums)
    scores = tl.where(rows < ncentroids, (sums * SCALE).to(tl.int32), NO_SCORE)

    height = tl.num_programs(1) * ROWS
    cells = table + (query * height + rows) * LANES + tl.arange(0, LANES)[None, :]
    tl.store(cells, scores.to(tl.int16))
    runs = tl.program_id(1) * (ROWS // RUN) + tl.arange(0, ROWS // RUN)[:, None]
    best = tl.max(tl.reshape(scores, (ROWS // RUN, RUN, LANES)), 1)
    tl.store(peaks + lanes * (height // RUN) + runs, best.to(tl.int16))
