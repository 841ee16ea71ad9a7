"""Select: the documents to rescore."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shard_worker.cuda.depths import Depths
from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.masks import is_allowed
from shard_worker.cuda.kernels.prune import PROMISING
from shard_worker.cuda.kernels.ranking import LAST, Ranked, append, compact, cut, load_keys, ordered

_FEWEST_WITNESSES = tl.constexpr(20)  # of the best estimates, whatever k is
_TOLERATED = tl.constexpr(20)  # for each so many hits, one witness need not have been promising


class Selected(NamedTuple):
    ranked: Ranked
    vectors: torch.Tensor  # int64 [batch]
    budget_reached: torch.Tensor  # int64 [batch]
    is_unsure: torch.Tensor  # int64 [batch]: the gather ranked some of the best low


def select(
    survivors: Ranked, lengths: torch.Tensor, margins: torch.Tensor, depths: Depths
) -> Selected:
    """Takes the survivors near or above the k-th estimate, until the vector budget runs out."""
    (batch, capacity), tile = survivors.keys.shape, tiles.current.selecting
    counts, *others = (torch.empty_like(survivors.counts) for _ in range(4))
    _select[triton.cdiv(batch, tile.rows),](
        *survivors,
        lengths,
        margins,
        depths.k,
        depths.min_ndocs,
        depths.max_vectors,
        depths.max_charge,
        counts,
        *others,
        batch,
        capacity,
        **tile.options,
    )
    return Selected(Ranked(survivors.keys, counts), *others)


def select_all(lengths: torch.Tensor, depths: Depths) -> Selected:
    batch, documents, tile = len(depths.k), len(lengths), tiles.current.sweeping
    counts, vectors, no = depths.k.new_zeros((3, batch + batch % 2))[:, :batch]  # aligned rows
    ranked = Ranked(counts.new_empty((batch, max(1, documents))), counts)
    _select_all[tile.programs_each(batch), batch](
        lengths, depths.k, depths.mask, *ranked, vectors, documents, **tile.options
    )
    return Selected(ranked, vectors, no, no)


@triton.jit(do_not_specialize=["batch", "capacity"])
def _select(
    keys: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    margins: tl.tensor,
    k: tl.tensor,
    min_ndocs: tl.tensor,
    max_vectors: tl.tensor,
    max_charge: tl.tensor,
    selected: tl.tensor,
    vectors: tl.tensor,
    budget_reached: tl.tensor,
    is_unsure: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, lists, columns = query < batch, keys + query * capacity, tl.arange(0, COLUMNS)[None, :]
    count = tl.load(counts + query, live, 0).to(tl.int32)
    hits = tl.load(k + query, live, 0)
    witnesses = tl.maximum(hits, _FEWEST_WITNESSES)
    best = cut(lists, count, hits, None, None, ROWS, COLUMNS)
    witnessed = cut(lists, count, witnesses, None, None, ROWS, COLUMNS)
    always = cut(lists, count, tl.load(min_ndocs + query, live, 0), None, None, ROWS, COLUMNS)
    budget, charge = tl.load(max_vectors + query, live, 0), tl.load(max_charge + query, live, 0)
    affordable = cut(lists, count, budget, lengths, charge, ROWS, COLUMNS)

    kth = tl.full((ROWS, 1), 0x7F800000, tl.int32)  # infinity
    surprises = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for first in range(0, tl.max(count), COLUMNS):
        own = load_keys(lists, first + columns, count)
        kth = tl.min(tl.where(own >= best, (own >> 32).to(tl.int32), kth), 1, keep_dims=True)
        surprises += ((own >= witnessed) & ((own & PROMISING) == 0)).to(tl.int32)
    tl.store(is_unsure + query, tl.sum(surprises, 1, keep_dims=True) > hits // _TOLERATED, live)
    near = ordered(kth).to(tl.float32, bitcast=True) - tl.load(margins + query, live, 0)
    near = ordered(near.to(tl.int32, bitcast=True)).to(tl.int64) << 32
    wanted = tl.minimum(tl.minimum(always, near), best)
    taken = tl.maximum(wanted, tl.minimum(best, affordable))

    sizes, is_cut = tl.full((ROWS, COLUMNS), 0, tl.int64), tl.full((ROWS, COLUMNS), 0, tl.int32)
    for first in range(0, tl.max(count), COLUMNS):
        own = load_keys(lists, first + columns, count)
        sizes += tl.load(lengths + (~own & LAST), own >= taken, 0)
        is_cut |= ((own >= wanted) & (own < taken)).to(tl.int32)
    tl.store(vectors + query, tl.sum(sizes, 1, keep_dims=True), live)
    tl.store(budget_reached + query, tl.max(is_cut, 1, keep_dims=True), live)
    tl.store(selected + query, compact(lists, count, taken, lists, COLUMNS), live)


@triton.jit(do_not_specialize=["documents"])
def _select_all(
    lengths: tl.tensor,
    k: tl.tensor,
    masks: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    vectors: tl.tensor,
    documents: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = tl.program_id(1).to(tl.int64)
    row = query + tl.full((1, 1), 0, tl.int64)
    count, mask = tl.where(tl.load(k + query) > 0, documents, 0), tl.load(masks + row)
    start = tl.program_id(0) * (ROWS * COLUMNS)
    for first in range(start, count, tl.num_programs(0) * (ROWS * COLUMNS)):
        ordinals = first + tl.arange(0, ROWS * COLUMNS)[None, :]
        chosen = is_allowed(mask, ordinals, ordinals < count)
        append(keys + row * documents, counts + row, (ordinals ^ LAST).to(tl.int64), chosen)
        size = tl.sum(tl.load(lengths + ordinals, chosen, 0).to(tl.int64))
        tl.atomic_add(vectors + query, size, size > 0, sem="relaxed")
