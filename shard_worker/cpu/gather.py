"""Gather: the rows in the opened cells, each with a rough score from those cells alone.

Lists ascend, so all of them are read in step, a window of rows at a time. A window starts at the
next row that some list holds. So the work follows the lists' lengths, and not the shard's size.
A row's best scores are gathered in a *slot*. While the lists are dense, every row of a window has
one. After a sparse window the next is wider, and a row gets a slot only when it is first met.
"""

from mmap import PAGESIZE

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
_DENSE_WINDOW = 2**14  # rows; their slots fit a core's own cache
_FIRST_WINDOW, _FEW_SLOTS = 2**17, 2**12  # the next window is twice as wide if this one filled few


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
        # Sweeping would waste a filter's savings, unless there is only one window.
        may_sweep = blocks == 1 and (not len(allowed) or own[STOP] - own[START] <= _DENSE_WINDOW)
        upcoming, size, is_dense, width = own[START], own[ENTRY_BYTES], may_sweep, _FIRST_WINDOW
        while upcoming < own[STOP] and not cancelled[0]:
            stop = min(upcoming + (_DENSE_WINDOW if is_dense else width), own[STOP])
            window, upcoming, slots = (upcoming, stop, own[TO_SHARD]), own[STOP], 0
            rows, rough, earlier = out.rows[found:], out.rough[found:], entries
            for block in range(blocks):
                state = probed, block, work, window, allowed, rows, slots
                # The first two arguments are constants, so that the loops do not branch on them.
                if is_dense:
                    marked = _mark(2, True, *state) if size == 2 else _mark(4, True, *state)
                else:
                    marked = _mark(2, False, *state) if size == 2 else _mark(4, False, *state)
                for slot in range(marked[0]):
                    rough[slot] = _take(work, slot) + (rough[slot] if slot < slots else 0)
                slots, upcoming, entries = marked[0], min(upcoming, marked[1]), entries + marked[2]
            for row in rows[:slots]:
                work.slots[np.uint64(row - window[0] - window[2])] = 0
            found += _sweep(work, window, allowed, rows, rough) if is_dense else slots
            if not is_dense and slots < _FEW_SLOTS:
                width = min(2 * width, WINDOW)
            is_dense = may_sweep and 2 * (entries - earlier) >= stop - window[0]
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
    """First for all the lists' bounds, and then for all their entries. Neighbours share a call."""
    for step in range(2):
        low = high = 0
        for own in lists:
            for block in range(blocks):
                for cell in probed.cells[block, 1 : 1 + probed.cells[block, 0]]:
                    begin = own[BOUNDS] + 4 * cell
                    begin, end = _list_of(own, cell) if step else (begin, begin + 8)
                    if not high <= end <= high + (end - begin) + PAGESIZE:
                        will_need(low, high - low)
                        low = begin
                    high = end
        will_need(low, high - low)


@inner
def _open_lists(own: np.ndarray, opened: np.ndarray, cursors: np.ndarray) -> None:
    """Sets each cursor to its list's first row in the shard."""
    cells = opened[1 : 1 + opened[0]]
    for at, cell in enumerate(cells):
        cursors[at, 0], cursors[at, 1] = _list_of(own, cell)
        prefetch(cursors[at, 0])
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
    entry_bytes: int,
    is_dense: bool,
    probed: Probe,
    block: int,
    work: Window,
    window: tuple[int, int, int],
    allowed: np.ndarray,
    rows: np.ndarray,
    slots: int,
) -> tuple[int, int, int]:
    """One pass over each list serves all 32 lanes, whichever of them opened the cell.

    Returns the slots given out so far, the lists' first row after the window, and the entries read.
    """
    cells, (first, stop, shift) = probed.cells[block, 1 : 1 + probed.cells[block, 0]], window
    cursors, best = work.cursors[block], address_of(work.best)
    floors = load(address_of(probed.floors[block]), np.uint8)
    table, table_rows = address_of(probed.table[block]), probed.table_rows[block]
    last, upcoming, read_bytes = len(cells) - 1, 2**62, 0
    for at, cell in enumerate(cells):
        later = cursors[np.uint64(min(at + _AHEAD, last)), 0]
        for line in range(0, 256 if is_dense else 384, 64):
            prefetch(later + line)
        gains = subtract_saturating(load(table + table_rows[cell] * LANES, np.uint8), floors)
        cursor, end = cursors[at, 0], cursors[at, 1]
        while cursor < end:
            row = _entry(cursor, entry_bytes)
            if row >= stop:
                upcoming = min(upcoming, row)
                break
            cursor += entry_bytes
            slot = row - first
            if not is_dense:
                if not is_allowed(allowed, row + shift):
                    continue
                known: int = np.int64(work.slots[np.uint64(row - first)])  # type: ignore[assignment]
                slots += known == 0
                slot = (known if known else slots) - 1
                work.slots[np.uint64(row - first)], rows[np.uint64(slot)] = slot + 1, row + shift
            store(best + slot * LANES, maximum(load(best + slot * LANES, np.uint8), gains))
        read_bytes += cursor - cursors[at, 0]
        cursors[at, 0] = cursor
    return slots, upcoming, read_bytes // entry_bytes


@inner
def is_allowed(allowed: np.ndarray, row: int) -> int:
    if not len(allowed):
        return 1
    return np.int64(allowed[np.uint64(row >> 6)]) >> (row & 63) & 1  # type: ignore[return-value]


@inner
def _take(work: Window, slot: int) -> int:
    address = address_of(work.best) + slot * LANES
    summed = total(load(address, np.uint8))
    store(address, splat(0, np.uint8))
    return summed


@inner
def _sweep(
    work: Window,
    window: tuple[int, int, int],
    allowed: np.ndarray,
    rows: np.ndarray,
    rough: np.ndarray,
) -> int:
    """Lists the candidates of a dense window, and counts them."""
    (first, stop, shift), found = window, 0
    for slot in range(stop - first):
        summed, row = _take(work, slot), first + slot + shift
        rows[np.uint64(found)], rough[np.uint64(found)] = row, summed
        found += (summed > 0) & is_allowed(allowed, row)
    return found
