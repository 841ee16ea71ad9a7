"""Keeps the best entries of each query's list, without sorting it.

An entry is one int64 key, with a score above an inverted ordinal. So keys are distinct, the larger
is the better, and ties go by ordinal. The best n are those from some key up, which bisection finds.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from shard_worker.cuda.kernels import tiles

EMPTY, _FULL = tl.constexpr(1 - 2**63), tl.constexpr(2**63 - 1)
LAST = tl.constexpr(2**31 - 1)  # the highest ordinal, and the mask of a key's
_FEWEST_PEAKS = 4096


class Ranked(NamedTuple):
    keys: torch.Tensor  # int64 [batch, capacity], in no order. A dropped entry is EMPTY
    counts: torch.Tensor  # int64 [batch]: the keys in use


def keys_of(ordinals: np.ndarray) -> np.ndarray:
    return LAST.value - ordinals.astype(np.int64)


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ordinals, and the scores if `scored` made them."""
    bits = (keys >> 32).astype(np.int32)
    return LAST.value - (keys & LAST.value), (bits ^ (bits >> 31 & LAST.value)).view(np.float32)


def keep_best(ranked: Ranked, wanted: torch.Tensor) -> Ranked:
    """In place. One program reads a list many times, so `thin` a long one first."""
    (batch, capacity), tile = ranked.keys.shape, tiles.current.ranking
    kept, grid = torch.empty_like(ranked.counts), (triton.cdiv(batch, tile.rows),)
    _keep_best[grid](*ranked, wanted, kept, batch, capacity, **tile.options)
    return Ranked(ranked.keys, kept)


def bound(ranked: Ranked, wanted: torch.Tensor) -> torch.Tensor:
    """int64 [batch]: the best `wanted` keys are those from this one up."""
    (batch, capacity), tile = ranked.keys.shape, tiles.current.ranking
    least, grid = torch.empty_like(ranked.counts), (triton.cdiv(batch, tile.rows),)
    _find_bound[grid](*ranked, wanted, least, batch, capacity, **tile.options)
    return least


def thin(ranked: Ranked, wanted: torch.Tensor) -> Ranked:
    """A copy with the best `wanted`, and few others.

    The list is dealt into twice that many piles. The n-th best of their peaks is at most the n-th
    best of all.
    """
    (batch, capacity), tile = ranked.keys.shape, tiles.current.sweeping
    grid = tile.programs_each(batch), batch
    peaks = Ranked(torch.empty_like(ranked.keys), torch.empty_like(ranked.counts))
    _find_peaks[grid](*ranked, wanted, *peaks, capacity, _FEWEST_PEAKS, **tile.options)
    least = bound(peaks, wanted)
    thinned = Ranked(peaks.keys, torch.zeros_like(ranked.counts))
    _copy_above[grid](*ranked, least, *thinned, capacity, **tile.options)
    return thinned


@triton.jit
def pack(scores: tl.tensor, ordinals: tl.tensor) -> tl.tensor:
    return (scores.to(tl.int64) << 32) + (ordinals ^ LAST)


@triton.jit
def ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float32's bits into an int32 of the same order, and back."""
    return bits ^ ((bits >> 31) & LAST)


@triton.jit
def scored(keys: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """The same ordinals, with float32 scores."""
    bits = tl.where(scores == 0, 0, ordered(scores.to(tl.int32, bitcast=True)))  # -0.0 is 0.0
    return (keys & LAST) + (bits.to(tl.int64) << 32)


@triton.jit
def load_keys(lists: tl.tensor, at: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """A list may also hold int16 scores, whose places are their ordinals."""
    if lists.dtype.element_ty == tl.int16:
        scores = tl.load(lists + at, at < counts, 0).to(tl.int64)
        keys = tl.where(at < counts, (scores << 32) + (at ^ LAST), EMPTY)
    else:
        keys = tl.load(lists + at, at < counts, EMPTY)
    return keys


@triton.jit
def cut(
    lists: tl.tensor,
    counts: tl.tensor,
    limits: tl.tensor,
    lengths: tl.tensor | None,
    max_charge: tl.tensor | None,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """For each of [ROWS, 1] lists, the key from which up it has the most that its limit allows.

    An entry counts as 1, or as its document's length up to `max_charge`.
    """
    longest, columns = tl.max(counts), tl.arange(0, COLUMNS)[None, :]
    lows, highs = (
        tl.full((ROWS, COLUMNS), _FULL, tl.int64),
        tl.full((ROWS, COLUMNS), EMPTY, tl.int64),
    )
    for first in range(0, longest, COLUMNS):
        keys = load_keys(lists, first + columns, counts)
        lows, highs = tl.minimum(lows, tl.where(keys > EMPTY, keys, _FULL)), tl.maximum(highs, keys)
    low = tl.min(lows, 1, keep_dims=True)
    high = tl.maximum(low, tl.max(highs, 1, keep_dims=True) + 1)
    if lengths is None:
        high = tl.where(counts <= limits, low, high)
    middle = low  # first, since all may fit
    while tl.max((low < high).to(tl.int32)) > 0:
        above = tl.full((ROWS, COLUMNS), 0, tl.int32 if lengths is None else tl.int64)
        for first in range(0, longest, COLUMNS):
            keys = load_keys(lists, first + columns, counts)
            if lengths is None:
                above += (keys >= middle).to(tl.int32)
            else:
                own = tl.load(lengths + (~keys & LAST), keys >= middle, 0)
                above += tl.minimum(own, max_charge)
        total = tl.sum(above, 1, keep_dims=True)
        high = tl.where(total <= limits, middle, high)
        low = tl.where(total > limits, middle + 1, tl.where(total == limits, middle, low))
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
    return high


@triton.jit
def compact(
    lists: tl.tensor, counts: tl.tensor, least: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Copies the keys from `least` up, in their order, and counts them. `out` may be `lists`."""
    kept = (counts * 0).to(tl.int32)
    for first in range(0, tl.max(counts), COLUMNS):
        keys = load_keys(lists, first + tl.arange(0, COLUMNS)[None, :], counts)
        is_kept = (keys >= least).to(tl.int32)
        places = kept + tl.cumsum(is_kept, 1) - 1
        tl.debug_barrier()
        tl.store(out + places, keys, keys >= least)
        kept += tl.sum(is_kept, 1, keep_dims=True)
    tl.debug_barrier()
    return kept


@triton.jit
def append(lists: tl.tensor, counts: tl.tensor, keys: tl.tensor, chosen: tl.tensor) -> None:
    """Adds each row's chosen keys to its list. `lists` and `counts` are [rows, 1] addresses."""
    ones = chosen.to(tl.int32)
    added = tl.sum(ones, 1, keep_dims=True).to(tl.int64)
    first = tl.atomic_add(counts, added, added > 0, sem="relaxed")
    tl.store(lists + first + (tl.cumsum(ones, 1) - 1), keys, chosen)


@triton.jit(do_not_specialize=["batch", "capacity"])
def _keep_best(
    keys: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    kept: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, lists = query < batch, keys + query * capacity
    count = tl.load(counts + query, live, 0).to(tl.int32)
    least = cut(lists, count, tl.load(wanted + query, live, 0), None, None, ROWS, COLUMNS)
    tl.store(kept + query, compact(lists, count, least, lists, COLUMNS), live)


@triton.jit(do_not_specialize=["batch", "capacity"])
def _find_bound(
    keys: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    bounds: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    count = tl.load(counts + query, query < batch, 0).to(tl.int32)
    limit = tl.load(wanted + query, query < batch, 0)
    least = cut(keys + query * capacity, count, limit, None, None, ROWS, COLUMNS)
    tl.store(bounds + query, least, query < batch)


@triton.jit(do_not_specialize=["capacity", "fewest"])
def _find_peaks(
    keys: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    peaks: tl.tensor,
    piles: tl.tensor,
    capacity: tl.tensor,
    fewest: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = tl.program_id(1).to(tl.int64)
    count = tl.load(counts + query)
    width = tl.minimum(tl.maximum(2 * tl.load(wanted + query), fewest), count)
    tl.store(piles + query, width)
    start = tl.program_id(0).to(tl.int64) * COLUMNS
    for first in range(start, width, tl.num_programs(0) * COLUMNS):
        pile = first + tl.arange(0, COLUMNS)[None, :]
        best = tl.full((ROWS, COLUMNS), EMPTY, tl.int64)
        for dealt in range(0, count, ROWS * width):
            at = dealt + tl.arange(0, ROWS)[:, None] * width + pile
            own = tl.load(keys + query * capacity + at, (pile < width) & (at < count), EMPTY)
            best = tl.maximum(best, own)
        tl.store(peaks + query * capacity + pile, tl.max(best, 0, keep_dims=True), pile < width)


@triton.jit(do_not_specialize=["capacity"])
def _copy_above(
    keys: tl.tensor,
    counts: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = tl.program_id(1).to(tl.int64)
    count, least = tl.load(counts + query), tl.load(bounds + query)
    row = query + tl.full((1, 1), 0, tl.int64)
    start = tl.program_id(0).to(tl.int64) * (ROWS * COLUMNS)
    for first in range(start, count, tl.num_programs(0) * (ROWS * COLUMNS)):
        at = first + tl.arange(0, ROWS * COLUMNS)[None, :]
        own = tl.load(keys + query * capacity + at, at < count, EMPTY)
        append(out + row * capacity, kept + row, own, own >= least)
