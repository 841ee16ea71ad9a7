"""Probe: every centroid's score on tensor cores, then each query vector's best cells."""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from latefleet.simd.dots import ROW_SCALE
from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.queries import LANES, QUERY_SCALE, Queries
from shard_worker.cuda.kernels.ranking import EMPTY, LAST, compact, cut, load_keys
from shard_worker.cuda.tables import InvertedLists

TABLE_SCALE = 2**14  # a table entry is a score over the query's norm, times this
NO_SCORE = tl.constexpr(-(2**15))
RUN = 32  # consecutive centroids that share one maximum, their peak
_SORTED = tl.constexpr(128)  # cells that are put in order at once


class Scores(NamedTuple):
    table: torch.Tensor  # int16 [batch, rows, LANES]; rows past the centroids hold NO_SCORE
    peaks: torch.Tensor  # int16 [batch, LANES, rows / RUN]: the best of each run


class OpenedCells(NamedTuple):
    cells: torch.Tensor  # int32 [batch, LANES, room], best first
    gains: torch.Tensor  # int32, at least 1: how far above the best cell left closed
    counts: torch.Tensor  # int32 [batch, LANES]: the cells in use


class Tally(NamedTuple):
    """The distinct cells that all of a query's blocks have opened. It starts as zeros."""

    is_open: torch.Tensor  # int32 [batch, words]: a bit for each cell
    cells: torch.Tensor  # int64 [batch]
    entries: torch.Tensor  # int64 [batch]: in their lists


def score_centroids(centroids: torch.Tensor, queries: Queries, block: int) -> Scores:
    batch, (ncentroids, padded), tile = len(queries.high), centroids.shape, tiles.current.scoring
    programs = triton.cdiv(ncentroids, tile.rows)
    table = centroids.new_empty((batch, programs * tile.rows, LANES), dtype=torch.int16)
    peaks = table.new_empty((batch, LANES, programs * tile.rows // RUN))
    # Queries vary fastest, so that a batch reads each centroid from memory once.
    _score_centroids[batch, programs](
        centroids,
        queries.high,
        queries.counts,
        table,
        peaks,
        ncentroids,
        block,
        queries.blocks,
        SCALE=TABLE_SCALE / (QUERY_SCALE * ROW_SCALE),
        PADDED=padded,
        STEP=gcd(padded, tile.columns),
        ROWS=tile.rows,
        RUN=RUN,
        LANES=LANES,
        num_warps=tile.warps,
    )
    return Scores(table, peaks)


def open_cells(
    scores: Scores,
    queries: Queries,
    block: int,
    lists: InvertedLists,
    ncells: torch.Tensor,
    room: int,
    tally: Tally,
) -> OpenedCells:
    """A lane's best n cells lie in its n runs with the highest peaks, so only those are ranked.

    `room` must exceed each query's `ncells`.
    """
    (batch, _, runs), tile = scores.peaks.shape, tiles.current.opening
    cells = scores.table.new_empty((batch, LANES, room), dtype=torch.int32)
    opened = OpenedCells(cells, torch.empty_like(cells), cells.new_empty((batch, LANES)))
    _open_cells[triton.cdiv(batch * LANES, tile.rows),](
        *scores,
        queries.live,
        ncells,
        lists.offsets,
        ncells.new_empty(cells.shape),
        ncells.new_empty(cells.shape),
        scores.table.new_empty((batch, LANES, min(room, runs) * RUN)),
        *opened,
        *tally,
        batch,
        block,
        queries.blocks,
        len(lists.offsets) - 1,
        runs,
        room,
        RUN=RUN,
        LANES=LANES,
        **tile.options,
    )
    return opened


@triton.jit(do_not_specialize=["ncentroids", "block", "blocks"])
def _score_centroids(
    centroids: tl.tensor,
    queries: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    peaks: tl.tensor,
    ncentroids: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    if tl.load(counts + query) == 0:
        return
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    own = queries + ((query * blocks + block) * LANES + lanes) * PADDED
    sums = tl.full((ROWS, LANES), 0, tl.float32)
    for first in range(0, PADDED, STEP):
        dims = first + tl.arange(0, STEP)
        left = tl.load(centroids + rows * PADDED + dims[None, :], rows < ncentroids, 0)
        sums = tl.dot(left.to(tl.float16), tl.load(own + dims[:, None]), sums)
    scores = tl.where(rows < ncentroids, (sums * SCALE).to(tl.int32), NO_SCORE)

    height = tl.num_programs(1) * ROWS
    tl.store(table + (query * height + rows) * LANES + lanes, scores.to(tl.int16))
    runs = tl.program_id(1) * (ROWS // RUN) + tl.arange(0, ROWS // RUN)[:, None]
    best = tl.max(tl.reshape(scores, (ROWS // RUN, RUN, LANES)), 1)
    tl.store(peaks + (query * LANES + lanes) * (height // RUN) + runs, best.to(tl.int16))


@triton.jit(do_not_specialize=["batch", "block", "blocks", "ncentroids", "runs", "room"])
def _open_cells(
    table: tl.tensor,
    peaks: tl.tensor,
    live: tl.tensor,
    ncells: tl.tensor,
    offsets: tl.tensor,
    best_runs: tl.tensor,
    best_members: tl.tensor,
    members: tl.tensor,
    cells: tl.tensor,
    gains: tl.tensor,
    counts: tl.tensor,
    is_open: tl.tensor,
    distinct: tl.tensor,
    entries: tl.tensor,
    batch: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    ncentroids: tl.tensor,
    runs: tl.tensor,
    room: tl.tensor,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    query, lane, inside = row // LANES, row % LANES, row < batch * LANES
    is_live = tl.load(live + (query * blocks + block) * LANES + lane, inside, 0) != 0
    wanted = tl.load(ncells + query, is_live, 0).to(tl.int32)
    ranked = tl.minimum(wanted + 1, ncentroids)
    own_peaks, own_runs, own_best = (
        peaks + row * runs,
        best_runs + row * room,
        best_members + row * room,
    )
    own_members = members + row * (tl.minimum(room, runs) * RUN)

    count = tl.where(is_live, runs, 0)
    least = cut(own_peaks, count, ranked, None, None, ROWS, COLUMNS)
    count = compact(own_peaks, count, least, own_runs, COLUMNS) * RUN
    for first in range(0, tl.max(count), COLUMNS):
        at = first + tl.arange(0, COLUMNS)[None, :]
        cell = (~tl.load(own_runs + at // RUN, at < count, 0) & LAST) * RUN + at % RUN
        score = tl.load(table + (query * runs * RUN + cell) * LANES + lane, at < count, 0)
        tl.store(own_members + at, score, at < count)
    tl.debug_barrier()
    least = cut(own_members, count, ranked, None, None, ROWS, COLUMNS)
    count = compact(own_members, count, least, own_best, COLUMNS)
    tl.store(counts + row, tl.minimum(count, wanted), inside)

    longest = tl.max(count)
    for first in range(0, longest, _SORTED):
        keys = load_keys(own_best, first + tl.arange(0, _SORTED)[None, :], count)
        rank, floor = tl.full((ROWS, _SORTED), 0, tl.int32), keys
        for other in range(longest):
            key = tl.load(own_best + other, other < count, EMPTY)
            rank += (key > keys).to(tl.int32)
            floor = tl.where(other < count, tl.minimum(floor, key), floor)
        opens, place = (keys > EMPTY) & (rank < wanted), ~keys & LAST
        cell = (~tl.load(own_runs + place // RUN, opens, 0) & LAST) * RUN + place % RUN
        tl.store(cells + row * room + rank, cell.to(tl.int32), opens)
        tl.store(gains + row * room + rank, ((keys >> 32) - (floor >> 32) + 1).to(tl.int32), opens)

        bit, word = 1 << (cell & 31).to(tl.int32), query * (ncentroids // 32 + 1) + (cell >> 5)
        is_new = opens & ((tl.atomic_or(is_open + word, bit, opens, sem="relaxed") & bit) == 0)
        listed = tl.load(offsets + cell + 1, is_new, 0) - tl.load(offsets + cell, is_new, 0)
        new = tl.sum(is_new.to(tl.int64), 1, keep_dims=True)
        tl.atomic_add(distinct + query, new, is_live, sem="relaxed")
        tl.atomic_add(entries + query, tl.sum(listed, 1, keep_dims=True), is_live, sem="relaxed")
