"""Gather: the documents in the opened cells, each with a rough score from those cells alone."""

import torch
import triton
import triton.language as tl

from shard_worker.cuda.probe import OpenedCells
from shard_worker.cuda.queries import LANES
from shard_worker.cuda.tables import InvertedLists

_ENTRIES = 512  # list entries that one Triton program reads at once
_MAX_PROGRAMS = 4096


def rough_scores(lists: InvertedLists, opened: OpenedCells, documents: int) -> torch.Tensor:
    """int32 [batch, documents]: each lane's best gain, summed. 0 if no opened cell lists it."""
    batch, _, ncells = opened.cells.shape
    cells = opened.cells.flatten(1)
    stops = lists.offsets[cells + 1]
    # A query's lists are walked as one, since a few cells are far longer than the rest.
    ends = (stops - lists.offsets[cells]).cumsum(1)
    best = lists.documents.new_zeros((batch, LANES, documents))
    expected = LANES * ncells * len(lists.documents) // (len(lists.offsets) - 1)
    _mark_documents[min(expected // _ENTRIES + 1, _MAX_PROGRAMS), batch](
        ends.contiguous(),
        (stops - ends).contiguous(),
        opened.gains.contiguous(),
        lists.documents,
        best,
        ncells,
        (LANES * ncells).bit_length(),
        documents,
        ENTRIES=_ENTRIES,
        LANES=LANES,
    )
    return best.sum(1, dtype=torch.int32)


@triton.jit(do_not_specialize=["ncells", "bits", "documents"])
def _mark_documents(
    ends: tl.tensor,
    shifts: tl.tensor,
    gains: tl.tensor,
    cell_documents: tl.tensor,
    best: tl.tensor,
    ncells: tl.tensor,
    bits: tl.tensor,
    documents: tl.tensor,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query = tl.program_id(1).to(tl.int64)
    lists = LANES * ncells
    own = query * lists
    total = tl.load(ends + own + lists - 1)
    start = tl.program_id(0).to(tl.int64) * ENTRIES
    for first in range(start, total, tl.num_programs(0) * ENTRIES):
        entries = first + tl.arange(0, ENTRIES).to(tl.int64)
        live = entries < total
        found = tl.full((ENTRIES,), 0, tl.int32)  # by bisection, the list that holds each entry
        for bit in range(bits):
            trial = tl.minimum(found + (1 << (bits - 1 - bit)), lists - 1)
            found = tl.where(tl.load(ends + own + trial - 1) <= entries, trial, found)
        ordinals = tl.load(cell_documents + entries + tl.load(shifts + own + found), live, 0)
        slots = best + (query * LANES + found // ncells) * documents + ordinals
        tl.atomic_max(slots, tl.load(gains + own + found), live, sem="relaxed")
