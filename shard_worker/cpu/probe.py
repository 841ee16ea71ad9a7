"""Probe: each query vector's best cells, looked for only in the groups nearest to the query."""

from typing import Any

import numpy as np

from latefleet.simd.dots import TILE, WORD, lane_scale, put_lane, quantise, score_tile
from latefleet.simd.rotation import rotate_into
from latefleet.simd.target import inner, kernel, sum_kernel
from latefleet.simd.vectors import (
    LANES,
    address_of,
    convert,
    lanes_at_least,
    load,
    lowest_bit,
    maximum,
    minimum,
    prefetch,
    shift_right,
    splat,
    store,
    subtract_saturating,
    where_at_least,
)
from shard_worker.cpu.scratch import Probe, Query, Ranking
from shard_worker.cpu.tables import Cells
from shard_worker.plan import DISTINCT_CELLS, Plan

TABLE_SHIFT = 7  # a table entry is the int16 score divided by 128, and at least 1
_LANES_PER_GROUP = 3  # how many vectors of a usual query choose the same group
# The table holds no negative score, and a rare word's vectors score below 0 with most centroids.
# So a lane's entries are lifted until the mean centroid's is at least this.
_LEAST_MEAN = 24


@sum_kernel
def load_query(vectors: int, count: int, cells: Cells, query: Query) -> float:
    """Rotates, quantises and packs the query at this address. Returns the quantisation's scale."""
    width = cells.rotation.shape[1]
    rotate_into(vectors, count, cells.rotation, address_of(query.rotated))
    scale, query.perfect[0] = np.inf, 0
    for at in range(count):
        scale = min(scale, lane_scale(query.rotated[at]))
        squares = np.float32(0)
        for component in range(width):
            squares += query.rotated[at, component] ** 2
        query.perfect[0] += np.sqrt(squares)
    quantised = np.empty(width, np.int8)
    words = quantised.view(WORD)
    query.blocks[(count - 1) // LANES] = 0
    for at in range(count):
        lane_sum = quantise(query.rotated[at], scale, quantised)
        put_lane(query.blocks[at // LANES], at % LANES, words, lane_sum)
    return scale


@kernel
def probe(
    cells: Cells,
    query: Query,
    out: Probe,
    work: Ranking,
    count: int,
    plan: Plan,
    cancelled: np.ndarray,
) -> int:
    """Opens `ngroups` groups, then `ncells` cells, for each vector. Returns the cells opened."""
    opened = out.background[0] = 0
    for block in range(-(-count // LANES)):
        if cancelled[0]:
            break
        lanes = min(LANES, count - block * LANES)
        opened += _probe_block(cells, query.blocks[block], out, work, block, lanes, plan)
    return opened


@inner
def _probe_block(
    cells: Cells,
    packed: np.ndarray,
    out: Probe,
    work: Ranking,
    block: int,
    lanes: int,
    plan: Plan,
) -> int:
    table, table_rows, groups = out.table[block], out.table_rows[block], out.groups[block]
    offsets, floors = cells.group_offsets, out.floors[block]
    dim, stride = cells.rotation.shape
    for group in groups[1 : 1 + groups[0]]:  # resets what the previous search opened
        table_rows[offsets[group] : offsets[group + 1]] = group

    score_tile(address_of(cells.mean_rows), stride, address_of(packed), dim, address_of(work.tile))
    work.lift[:] = 0
    for lane in range(lanes):
        out.background[0] += work.tile[0, lane]
        if plan.threshold == -1:  # a threshold needs the scores as they are
            work.lift[lane] = max(0, _LEAST_MEAN - (work.tile[0, lane] >> TABLE_SHIFT))
    centres = len(offsets) - 1
    _score_rows(address_of(cells.centre_rows), centres, stride, packed, dim, table, 0, work, 0)
    usual = plan.ngroups * lanes // _LANES_PER_GROUP
    groups[0] = _choose_enough(table, 0, centres, lanes, plan.ngroups, usual, floors, work)
    group_floors = load(address_of(floors), np.uint8)
    for at in range(groups[0]):
        groups[1 + at] = work.rows[at]

    first = row = -(-centres // TILE) * TILE
    centroids = address_of(cells.centroid_rows)
    for at in range(1, 1 + groups[0]):
        low, high = offsets[groups[at]], offsets[groups[at] + 1]
        upcoming = centroids + offsets[groups[min(at + 1, groups[0])]] * stride
        rows = centroids + low * stride
        _score_rows(rows, high - low, stride, packed, dim, table, row, work, upcoming)
        own_rows, owners = table_rows[low:high], work.centroid_of[row:]
        for member in range(high - low):
            own_rows[member] = row + member
            owners[member] = low + member
        row += -(-(high - low) // TILE) * TILE

    usual = int(plan.ncells * lanes * DISTINCT_CELLS) * plan.adaptive
    chosen = _choose_enough(table, first, row, lanes, plan.ncells, usual, floors, work)
    # A floor stands in for a row's best unopened cell, which is seldom as good as an opened one.
    cell_floors = load(address_of(floors), np.uint8)
    above = subtract_saturating(cell_floors, group_floors)
    store(address_of(floors), cell_floors - above + shift_right(above, 2))
    out.cells[block, 0] = chosen
    for at in range(chosen):
        out.cells[block, 1 + at] = work.centroid_of[work.rows[at]]
    return chosen


@inner
def _score_rows(
    rows: int,
    count: int,
    stride: int,
    packed: np.ndarray,
    dim: int,
    table: np.ndarray,
    first_row: int,
    work: Ranking,
    upcoming: int,
) -> None:
    """Fills whole tiles of the table, with zeros past `count`, and notes each tile's peak."""
    for first in range(0, count, TILE):
        ahead = rows + (first + 2 * TILE) * stride
        if upcoming and first + 2 * TILE >= count:
            ahead = upcoming + (first + 2 * TILE - count) * stride
        for line in range(ahead, ahead + TILE * stride, 64):
            prefetch(line)
        score_tile(rows + first * stride, stride, address_of(packed), dim, address_of(work.tile))
        peak = splat(0, np.uint8)
        for row in range(TILE):
            scores = load(address_of(work.tile) + row * LANES * 2, np.int16)
            scores = shift_right(scores, TABLE_SHIFT) + load(address_of(work.lift), np.int16)
            scores = minimum(maximum(scores, splat(1, np.int16)), splat(254, np.int16))
            entry = convert(scores, np.uint8) if first + row < count else splat(0, np.uint8)
            store(address_of(table) + (first_row + first + row) * LANES, entry)
            peak = maximum(peak, entry)
        store(address_of(work.peaks) + (first_row + first) // TILE * LANES, peak)


@inner
def _choose_enough(
    table: np.ndarray,
    first: int,
    stop: int,
    lanes: int,
    wanted: int,
    usual: int,
    floors: np.ndarray,
    work: Ranking,
) -> int:
    """A short query's vectors choose the same rows, so each gets more, up to the `usual` total."""
    chosen, usual = (
        _choose_rows(table, first, stop, lanes, wanted, floors, work),
        min(usual, stop - first),
    )
    if 0 < 4 * chosen < 3 * usual:
        wanted = min(wanted * usual // chosen, stop - first)
        chosen = _choose_rows(table, first, stop, lanes, wanted, floors, work)
    return chosen


@inner
def _choose_rows(
    table: np.ndarray,
    first: int,
    stop: int,
    lanes: int,
    wanted: int,
    floors: np.ndarray,
    work: Ranking,
) -> int:
    """Lists in work.rows the rows that are among some lane's best `wanted`, and counts them."""
    live = (1 << lanes) - 1
    peaks, shortlist, rows = address_of(work.peaks), address_of(work.shortlist), address_of(table)
    tiles = range(first // TILE, -(-stop // TILE))
    # A lane's n-th best peak is a lower bound on its n-th best row, and rules most rows out.
    bound = _nth_best(peaks + tiles.start * LANES, tiles.stop - tiles.start, wanted)
    count = 0
    for tile in tiles:
        if lanes_at_least(load(peaks + tile * LANES, np.uint8), bound) & live:
            for row in range(tile * TILE, (tile + 1) * TILE):
                work.rows[count] = row
                count += (lanes_at_least(load(rows + row * LANES, np.uint8), bound) & live) != 0
    for at in range(count):
        store(shortlist + at * LANES, load(rows + work.rows[at] * LANES, np.uint8))
    floor = _nth_best(shortlist, count, wanted)

    # Rows that tie with a lane's floor are taken only while that lane has room.
    one = splat(1, np.uint8)
    store(address_of(work.quotas), splat(wanted, np.int32) - _count(shortlist, count, floor + one))
    chosen = 0
    for at in range(count):
        entry = load(shortlist + at * LANES, np.uint8)
        taken = lanes_at_least(entry, floor + one) & live
        ties = lanes_at_least(entry, floor) & live & ~taken
        while ties:
            lane = lowest_bit(ties)
            taken |= work.quotas[lane] > 0
            work.quotas[lane] -= 1
            ties &= ties - 1
        work.rows[chosen] = work.rows[at]
        chosen += taken != 0
    store(address_of(floors), subtract_saturating(floor, one))
    floors[lanes:] = 255
    return chosen


@inner
def _nth_best(rows: int, count: int, wanted: int) -> Any:
    """Per lane, the largest byte that `wanted` of the rows reach; at least 1."""
    found = splat(0, np.uint8)
    for bit in range(7, -1, -1):
        trial = found | splat(1 << bit, np.uint8)
        found = where_at_least(_count(rows, count, trial), splat(wanted, np.int32), trial, found)
    return maximum(found, splat(1, np.uint8))


@inner
def _count(rows: int, count: int, least: Any) -> Any:
    """Per lane, how many of the rows reach `least`."""
    counts = splat(0, np.int32)
    for first in range(0, count, 255):
        run = splat(0, np.uint8)
        for row in range(first, min(first + 255, count)):
            entry = load(rows + row * LANES, np.uint8)
            run = where_at_least(entry, least, run + splat(1, np.uint8), run)
        counts = counts + convert(run, np.int32)
    return counts
