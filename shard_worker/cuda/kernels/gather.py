"""Gather: the documents in the opened cells, each with a rough score from those cells alone.

That score is the sum of each lane's best gain. A lane reads its cells best first, so its best is
the first to reach a document. Programs share a lane by each taking some piles of every list.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.masks import is_allowed
from shard_worker.cuda.kernels.probe import OpenedCells
from shard_worker.cuda.kernels.queries import LANES
from shard_worker.cuda.kernels.ranking import LAST, Ranked, append, pack
from shard_worker.cuda.tables import PILES, InvertedLists


def rough_scores(
    lists: InvertedLists, opened: Sequence[OpenedCells], masks: torch.Tensor, marks: torch.Tensor
) -> Ranked:
    """Takes each block's cells, and the address of each query's mask.

    `marks` is int64 [batch, documents]: the lanes that have reached a document, above its score.
    It is all zeros before and after. Only the candidates' are touched.
    """
    (batch, capacity), tile, sweep = marks.shape, tiles.current.marking, tiles.current.sweeping
    found = Ranked(torch.empty_like(marks), torch.zeros_like(masks))
    parts = tile.programs_each(triton.next_power_of_2(batch))
    for block, (cells, gains, counts) in enumerate(opened):
        room, grid = cells.shape[2], (triton.cdiv(batch * LANES, tile.rows), parts)
        bounds = masks.new_empty((batch * LANES, parts + 1, room))
        shape = {"rows": batch * LANES, "room": room}
        _divide_lists[grid](*lists, cells, counts, bounds, **shape, PILES=PILES, **tile.options)
        _mark_documents[grid](
            lists.documents,
            bounds,
            gains,
            counts,
            masks,
            marks,
            *found,
            capacity,
            **shape,
            LANES=LANES,
            **tile.options,
        )
        carried = LAST.value if block + 1 < len(opened) else 0
        _collect[sweep.programs_each(batch), batch](
            marks, *found, capacity, carried, **sweep.options
        )
    return found


@triton.jit(do_not_specialize=["rows", "room"])
def _divide_lists(
    offsets: tl.tensor,
    documents: tl.tensor,
    cells: tl.tensor,
    counts: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    room: tl.tensor,
    PILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Finds where each part's piles start in each opened list."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part, parts = tl.program_id(1), tl.num_programs(1)
    count, own = tl.load(counts + row, row < rows, 0), bounds + (row * (parts + 1) + part) * room
    for first in range(0, tl.max(count), COLUMNS):
        rank = first + tl.arange(0, COLUMNS)[None, :]
        cell = tl.load(cells + row * room + rank, rank < count, 0)
        low = tl.load(offsets + cell, rank < count, 0)
        high = tl.load(offsets + cell + 1, rank < count, 0)
        if part == parts - 1:
            tl.store(own + room + rank, high, rank < count)
        high = tl.where(part == 0, low, high)
        left = tl.max(high - low)
        while left > 0:
            middle = (low + high) >> 1
            pile = tl.load(documents + middle, low < high, PILES - 1) % PILES
            is_before = pile < part * PILES // parts
            low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
            left >>= 1
        tl.store(own + rank, low, rank < count)


@triton.jit(do_not_specialize=["capacity", "rows", "room"])
def _mark_documents(
    documents: tl.tensor,
    bounds: tl.tensor,
    gains: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    marks: tl.tensor,
    keys: tl.tensor,
    found: tl.tensor,
    capacity: tl.tensor,
    rows: tl.tensor,
    room: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    query, columns = row // LANES, tl.arange(0, COLUMNS)[None, :]
    count, mask = tl.load(counts + row, row < rows, 0), tl.load(masks + query, row < rows, 0)
    starts = bounds + (row * (tl.num_programs(1) + 1) + tl.program_id(1)) * room
    bit = tl.full((ROWS, 1), 2**32, tl.int64) << (row % LANES)

    rank = tl.full((ROWS, 1), 0, tl.int32)
    at, stop = tl.load(starts, count > 0, 0), tl.load(starts + room, count > 0, 0)
    ordinals = tl.load(documents + at + columns, at + columns < stop, -1)
    while tl.max(count - rank) > 0:
        live, gain = (
            is_allowed(mask, ordinals, ordinals >= 0),
            tl.load(gains + row * room + rank, rank < count, 0),
        )
        own, new_keys = marks + query * capacity + ordinals, (ordinals ^ LAST).to(tl.int64)
        before = tl.atomic_or(own, bit, live, sem="relaxed")

        # The next entries are read while that is under way.
        is_done = at + COLUMNS >= stop
        rank += is_done.to(tl.int32)
        moves = is_done & (rank < count)
        at = tl.where(moves, tl.load(starts + rank, moves, 0), at + COLUMNS)
        stop = tl.where(moves, tl.load(starts + room + rank, moves, 0), stop)
        ordinals = tl.load(documents + at + columns, at + columns < stop, -1)

        tl.atomic_add(own, gain.to(tl.int64), live & ((before & bit) == 0), sem="relaxed")
        append(keys + query * capacity, found + query, new_keys, live & (before == 0))
        tl.debug_barrier()


@triton.jit(do_not_specialize=["capacity", "carried"])
def _collect(
    marks: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    carried: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Puts the candidates' scores in their keys, and clears their marks but for those bits."""
    query = tl.program_id(1).to(tl.int64)
    count, start = tl.load(counts + query), tl.program_id(0).to(tl.int64) * (ROWS * COLUMNS)
    for first in range(start, count, tl.num_programs(0) * (ROWS * COLUMNS)):
        at = first + tl.arange(0, ROWS * COLUMNS)
        ordinals = ~tl.load(keys + query * capacity + at, at < count, 0) & LAST
        mark = tl.atomic_and(
            marks + query * capacity + ordinals, carried.to(tl.int64), at < count, sem="relaxed"
        )
        tl.store(keys + query * capacity + at, pack(mark & LAST, ordinals), at < count)
