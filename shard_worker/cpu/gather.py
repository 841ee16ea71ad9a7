"""Gather: the rows in the opened cells, each with a rough score from those cells alone.

Lists ascend, so all of them are read in step, a window of rows at a time. A window starts at the
next row that some list holds. So the work follows the lists' lengths, and not the shard's size.
"""

import numpy as np

from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import (
    LANES,
    address_of,
    load,
    maximum,
    prefetch,
    read,
    splat,
    store,
    subtract_saturating,
    total,
)
from shard_worker.cpu.paging import will_need
from shard_worker.cpu.scratch import WINDOW, Candidates, Probe, Window
from shard_worker.cpu.tables import BOUNDS, ENTRIES, ENTRY_BYTES, START, STOP, TO_SHARD

_AHEAD = 6  # how many cells ahead a list is prefetched
_SWEPT = 2  # a window with an entry for every so many rows is swept, rather than revisited


@kernel
def gather(
    lists: np.ndarray,
    probed: Probe,
    work: Window,
    out: Candidates,
    count: int,
    allowed: np.ndarray,
    is_cold: bool,
    cancelled: np.ndarray,
) -> tuple[int, int]:
    """A rough score is the sum over lanes of a row's best cell score, less the floor.

    `allowed` is a bitset of rows, or empty for all. Returns the counts of entries and candidates.
    """
    blocks, entries, found = -(-count // LANES), 0, 0
    if cancelled[0]:  # the probe may then have left blocks out
        return 0, 0
    if is_cold:
        _ask_for_lists(lists, probed, blocks)
    for own in lists:
        for block in range(blocks):
            _open_lists(own, probed.cells[block], work.cursors[block])
        upcoming = own[START]
        while upcoming < own[STOP] and not cancelled[0]:
            first, stop, marked = upcoming, min(upcoming + WINDOW, own[STOP]), 0
            upcoming = own[STOP]
            for block in range(blocks):
                if own[ENTRY_BYTES] == 2:  # as a constant, so that the loop does not branch
                    marked, next_row = _mark(2, probed, block, work, first, stop, marked)
                else:
                    marked, next_row = _mark(4, probed, block, work, first, stop, marked)
                upcoming = min(upcoming, next_row)
                is_swept = marked * _SWEPT >= stop - first
                visits, shift = stop - first if is_swept else marked, first + own[TO_SHARD]
                if block < blocks - 1:
                    for at in range(visits):
                        slot = at if is_swept else work.touched[at]
                        work.sums[slot] += _take(work, slot)
                elif blocks == 1 and is_swept and not len(allowed):  # as constants, for speed
                    found = _collect(work, visits, True, False, shift, allowed[:0], out, found)
                else:
                    found = _collect(work, visits, is_swept, blocks > 1, shift, allowed, out, found)
            entries += marked
    for at in range(found, found + LANES):
        out.rough[at] = 0
    return entries, found


@inner
def _list_of(own: np.ndarray, cell: int) -> tuple[int, int]:
    """The addresses at which a cell's list begins and ends."""
    begin = np.int64(read(own[BOUNDS] + 4 * cell, np.uint32))
    end = np.int64(read(own[BOUNDS] + 4 * cell + 4, np.uint32))
    return own[ENTRIES] + begin * own[ENTRY_BYTES], own[ENTRIES] + end * own[ENTRY_BYTES]


@inner
def _entry(address: int, entry_bytes: int) -> int:
    if entry_bytes == 2:
        return np.int64(read(address, np.uint16))  # type: ignore[return-value]
    return np.int64(read(address, np.uint32))  # type: ignore[return-value]


@inner
def _ask_for_lists(lists: np.ndarray, probed: Probe, blocks: int) -> None:
    """First for all the lists' bounds, and then for all their entries."""
    for step in range(2):
        for own in lists:
            for block in range(blocks):
                for cell in probed.cells[block, 1 : 1 + probed.cells[block, 0]]:
                    begin = own[BOUNDS] + 4 * cell
                    begin, end = _list_of(own, cell) if step else (begin, begin + 8)
                    will_need(begin, end - begin)


@inner
def _open_lists(own: np.ndarray, opened: np.ndarray, cursors: np.ndarray) -> None:
    """Sets each cursor to its list's first row in the shard."""
    cells = opened[1 : 1 + opened[0]]
    for at, cell in enumerate(cells):
        cursors[at, 0], cursors[at, 1] = _list_of(own, cell)
    size, last = own[ENTRY_BYTES], len(cells) - 1
    for at in range(len(cells) if own[START] else 0):
        later = cursors[min(at + _AHEAD, last)]
        prefetch((later[0] + later[1]) >> 1)
        cursor, left = cursors[at, 0], (cursors[at, 1] - cursors[at, 0]) >> (size >> 1)
        while left:
            half = left >> 1
            is_before = _entry(cursor + half * size, size) < own[START]
            cursor += (left - half) * size * is_before
            left = half
        cursors[at, 0] = cursor


@inner
def _mark(
    entry_bytes: int, probed: Probe, block: int, work: Window, first: int, stop: int, marked: int
) -> tuple[int, int]:
    """One pass over each list serves all 32 lanes, whichever of them opened the cell.

    Returns the count of the window's entries so far, and the lists' first row after the window.
    """
    cells = probed.cells[block, 1 : 1 + probed.cells[block, 0]]
    cursors, best = work.cursors[block], address_of(work.best)
    floors = load(address_of(probed.floors[block]), np.uint8)
    table, table_rows = address_of(probed.table[block]), probed.table_rows[block]
    last, upcoming = len(cells) - 1, 2**62
    for at, cell in enumerate(cells):
        later = cursors[np.uint64(min(at + _AHEAD, last)), 0]
        for line in range(0, 256, 64):
            prefetch(later + line)
        gains = subtract_saturating(load(table + table_rows[cell] * LANES, np.uint8), floors)
        cursor, end = cursors[at, 0], cursors[at, 1]
        while cursor < end:
            row = _entry(cursor, entry_bytes)
            if row >= stop:
                upcoming = min(upcoming, row)
                break
            work.touched[np.uint64(marked & (WINDOW - 1))] = row - first
            slot = best + (row - first) * LANES
            store(slot, maximum(load(slot, np.uint8), gains))
            cursor += entry_bytes
            marked += 1
        cursors[at, 0] = cursor
    return marked, upcoming


@inner
def _take(work: Window, slot: int) -> int:
    address = address_of(work.best) + np.int64(slot) * LANES
    summed = total(load(address, np.uint8))
    store(address, splat(0, np.uint8))
    return summed


@inner
def _collect(
    work: Window,
    visits: int,
    is_swept: bool,
    has_sums: bool,
    shift: int,
    allowed: np.ndarray,
    out: Candidates,
    found: int,
) -> int:
    """Adds the window's rows to the candidates, and clears it. A row met again then scores 0."""
    for at in range(visits):
        slot = np.uint64(at if is_swept else work.touched[at])
        rough, row = _take(work, slot), np.int64(slot) + shift
        if has_sums:
            rough += work.sums[slot]
            work.sums[slot] = 0
        out.rows[np.uint64(found)], out.rough[np.uint64(found)] = row, rough
        is_allowed = np.int64(allowed[np.uint64(row >> 6)]) >> (row & 63) if len(allowed) else 1
        found += (rough > 0) & is_allowed
    return found
