"""Gather: the documents in the opened cells, each with a rough score from those cells alone."""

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
from shard_worker.cpu.scratch import Hits, Probe
from shard_worker.cpu.tables import BEGINS, ENDS, ENTRIES, START, STOP, InvertedLists

_AHEAD = 6  # how many cells ahead an inverted list is prefetched


@kernel
def gather(
    lists: InvertedLists,
    probed: Probe,
    out: Hits,
    count: int,
    allowed: np.ndarray,
    cancelled: np.ndarray,
) -> tuple[int, int]:
    """Fills out.rough: the sum over lanes of a document's best cell score, less the floor.

    `allowed` is a mask by row, or empty for all. Returns the counts of token hits and documents.
    """
    out.rough[:] = 0
    best = address_of(out.best)
    token_hits = 0
    for block in range(-(-count // LANES)):
        if cancelled[0]:  # the probe may then have left this block out
            break
        cells = probed.cells[block, 1 : 1 + probed.cells[block, 0]]
        for cell in cells:
            token_hits += lists.cell_sizes[cell]
        row = 0
        for slice_ in lists.slices:
            _mark_documents(slice_, cells, probed, block, best - slice_[START] * LANES)
            rough = out.rough[row : row + slice_[STOP] - slice_[START]]
            for at in range(len(rough)):
                rough[at] += total(load(best + at * LANES, np.uint8))
                store(best + at * LANES, splat(0, np.uint8))
            row += len(rough)
    for row in range(len(allowed)):
        out.rough[row] *= allowed[row]
    documents = 0
    for at in range(len(out.rough)):
        documents += out.rough[at] > 0
    return token_hits, documents


@inner
def _mark_documents(
    slice_: np.ndarray, cells: np.ndarray, probed: Probe, block: int, best: int
) -> None:
    """One pass over each list serves all 32 lanes, whichever of them opened the cell."""
    begins, ends, entries = slice_[BEGINS], slice_[ENDS], slice_[ENTRIES]
    floors = load(address_of(probed.floors[block]), np.uint8)
    table, table_rows = address_of(probed.table[block]), probed.table_rows[block]
    last = len(cells) - 1
    for at, cell in enumerate(cells):
        prefetch(begins + 4 * cells[min(at + 2 * _AHEAD, last)])
        later = cells[min(at + _AHEAD, last)]
        upcoming = entries + 2 * np.int64(read(begins + 4 * later, np.uint32))
        for line in range(0, 256, 64):
            prefetch(upcoming + line)
        gains = subtract_saturating(load(table + table_rows[cell] * LANES, np.uint8), floors)
        begin = np.int64(read(begins + 4 * cell, np.uint32))
        for entry in range(begin, np.int64(read(ends + 4 * cell, np.uint32))):
            slot = best + np.int64(read(entries + 2 * entry, np.uint16)) * LANES
            store(slot, maximum(load(slot, np.uint8), gains))
