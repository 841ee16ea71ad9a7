"""Prune: estimates MaxSim from all of a document's vectors, with 8-bit products on tensor cores.

Centroids and levels are multiplied as the bytes that they are, and weighted afterwards. So nothing
is decompressed, and the only error of note is that of rounding the query.
"""

from math import gcd

import torch
import triton
import triton.language as tl

from latefleet.simd.dots import ROW_SCALE
from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.queries import RoundedQueries
from shard_worker.cuda.kernels.ragged import locate_vectors, maxima, tiling
from shard_worker.cuda.kernels.ranking import EMPTY, Ranked, scored
from shard_worker.cuda.tables import Tables

PROMISING = tl.constexpr(2**31)  # a key's spare bit
_EACH_BYTE = tl.constexpr(0x01010101)


def estimate(
    tables: Tables,
    queries: RoundedQueries,
    ranked: Ranked,
    thresholds: torch.Tensor,
    promising: torch.Tensor,
) -> torch.Tensor:
    """Replaces the scores in the keys, and marks the keys that were at least `promising`.

    Drops a document whose centroids all score below the float64 threshold, if that is above -1.
    Returns how many each query dropped.
    """
    grid, options = tiling(tables, ranked, tiles.current.estimating)
    padded, dropped = tables.centroids.shape[1], torch.zeros_like(ranked.counts)
    _estimate[grid](
        *ranked,
        dropped,
        thresholds,
        promising,
        tables.starts,
        tables.lengths,
        *tables.stored,
        tables.centroids,
        tables.level_bytes,
        tables.levels,
        tables.weight_values,
        queries.components,
        queries.steps,
        ranked.keys.shape[1],
        queries.steps.shape[1],
        NBITS=tables.nbits,
        WIDTH=tables.stored.residuals.shape[1],
        PADDED=padded,
        RUN=gcd(padded, tiles.current.estimating.columns),
        ROW_SCALE=ROW_SCALE,
        **options,
    )
    return dropped


@triton.jit(do_not_specialize=["capacity", "blocks"])
def _estimate(
    keys: tl.tensor,
    counts: tl.tensor,
    dropped: tl.tensor,
    thresholds: tl.tensor,
    promising: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tensor,
    weights: tl.tensor,
    residuals: tl.tensor,
    centroids: tl.tensor,
    level_bytes: tl.tensor,
    levels: tl.tensor,
    weight_values: tl.tensor,
    components: tl.tensor,
    steps: tl.tensor,
    capacity: tl.tensor,
    blocks: tl.tensor,
    NBITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    RUN: tl.constexpr,
    ROW_SCALE: tl.constexpr,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query, slots = tl.program_id(1).to(tl.int64), tl.arange(0, DOCUMENTS)
    count, threshold = tl.load(counts + query).to(tl.int32), tl.load(thresholds + query)
    widest = tl.max(tl.abs(tl.load(levels + tl.arange(0, 2**NBITS))))
    pairs = weights.to(tl.pointer_type(tl.uint16))
    for slot in range(tl.program_id(0) * DOCUMENTS, count, tl.num_programs(0) * DOCUMENTS):
        own, total = keys + query * capacity + slot, tl.full((DOCUMENTS,), 0, tl.float32)
        first, left = locate_vectors(own, count - slot, starts, lengths, DOCUMENTS, TOKENS)
        longest, first, left = tl.max(left, 0), first[:, None], left[:, None]
        nearest = tl.full((DOCUMENTS,), -float("inf"), tl.float32)
        for block in range(blocks):
            lanes = (query * blocks + block) * LANES + tl.arange(0, LANES)[None, :]
            vectors, step = components + lanes * PADDED, tl.load(steps + lanes) / ROW_SCALE
            best = tl.full((DOCUMENTS * TOKENS, LANES), -float("inf"), tl.float32)
            code, pair = tl.load(codes + first, left > 0, 0), tl.load(pairs + first, left > 0, 0)
            for done in range(0, longest, TOKENS):
                live, rows = done < left, first + done
                w_c = tl.load(weight_values + (pair & 255).to(tl.int32))
                w_r = tl.load(weight_values + 256 + (pair >> 8).to(tl.int32)) * widest
                centroid = centroids + code.to(tl.int64) * PADDED
                # The next codes are read while these are in use.
                code = tl.load(codes + rows + TOKENS, done + TOKENS < left, 0)
                pair = tl.load(pairs + rows + TOKENS, done + TOKENS < left, 0)
                of_centroids = tl.full(best.shape, 0, tl.int32)
                of_levels = tl.full(best.shape, 0, tl.int32)
                for start in range(0, PADDED, RUN):
                    dims = start + tl.arange(0, RUN)
                    own_residuals = residuals + rows * WIDTH
                    packed = _read(own_residuals, live, start, NBITS, WIDTH, PADDED, RUN)
                    coarse = tl.load(centroid + dims[None, :])
                    fine = _levels(level_bytes, packed, NBITS)
                    right = tl.load(vectors + dims[:, None])
                    of_centroids = tl.dot(coarse, right, of_centroids, out_dtype=tl.int32)
                    of_levels = tl.dot(fine, right, of_levels, out_dtype=tl.int32)
                sums = w_c * of_centroids.to(tl.float32) + w_r * of_levels.to(tl.float32)
                best = tl.maximum(best, tl.where(live, sums, -float("inf")))
            best = maxima(best, DOCUMENTS, TOKENS, LANES)
            total += tl.sum(tl.where(best > -float("inf"), best, 0) * step, 1)

            if threshold > -1:  # which is rare, so the loop above does not pay for it
                near = _best_centroids(centroids, codes + first, left, vectors, PADDED, RUN, TOKENS)
                near = tl.where((left > 0) & (step > 0), near.to(tl.float32) * step, -float("inf"))
                nearest = tl.maximum(nearest, tl.max(maxima(near, DOCUMENTS, TOKENS, LANES), 1))
        key = tl.load(own + slots, slots < count - slot, 0)
        mark = (key >= tl.load(promising + query)).to(tl.int64) * PROMISING
        key = scored(key, total) + mark
        if threshold > -1:
            is_weak = (nearest < threshold) & (slots < count - slot)
            key = tl.where(is_weak, EMPTY, key)
            tl.atomic_add(dropped + query, tl.sum(is_weak.to(tl.int64)), sem="relaxed")
        tl.store(own + slots, key, slots < count - slot)


@triton.jit
def _best_centroids(
    centroids: tl.tensor,
    codes: tl.tensor,
    left: tl.tensor,
    vectors: tl.tensor,
    PADDED: tl.constexpr,
    RUN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Each tile row's best product of a centroid with each of [1, lanes] query vectors."""
    best = tl.full((codes.shape[0], vectors.shape[1]), -(2**31), tl.int32)
    for done in range(0, tl.max(left), TOKENS):
        own = centroids + tl.load(codes + done, done < left, 0).to(tl.int64) * PADDED
        sums = tl.full(best.shape, 0, tl.int32)
        for start in range(0, PADDED, RUN):
            dims = start + tl.arange(0, RUN)
            coarse, right = tl.load(own + dims[None, :]), tl.load(vectors + dims[:, None])
            sums = tl.dot(coarse, right, sums, out_dtype=tl.int32)
        best = tl.where(done < left, tl.maximum(best, sums), best)
    return best


@triton.jit
def _read(
    residuals: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    NBITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The fields of RUN dimensions in the low bits of bytes, four to an int32 if that is faster."""
    PLANE: tl.constexpr = PADDED * NBITS // 8
    SIZE: tl.constexpr = 4 if NBITS < 4 and WIDTH % 4 == 0 else 1
    if SIZE == 4:
        residuals = residuals.to(tl.pointer_type(tl.int32))
    at = start // SIZE + tl.arange(0, RUN // SIZE)[None, :]
    columns, planes = at % (PLANE // SIZE), at // (PLANE // SIZE)
    packed = tl.load(residuals + columns, live & (columns < WIDTH // SIZE), 0)
    return packed >> (planes * NBITS).to(packed.dtype)


@triton.jit
def _levels(level_bytes: tl.tensor, fields: tl.tensor, NBITS: tl.constexpr) -> tl.tensor:
    """int8 [rows, dimensions]."""
    if fields.dtype == tl.uint8:
        levels = tl.load(level_bytes + (fields.to(tl.int32) & (2**NBITS - 1)))
    else:  # a polynomial in the bits, with levels raised by 128 so that no byte borrows
        first, second = tl.load(level_bytes).to(tl.int32), tl.load(level_bytes + 1).to(tl.int32)
        odd = fields & _EACH_BYTE
        words = (first + 128) * _EACH_BYTE + odd * (second - first)
        if NBITS == 2:
            third = tl.load(level_bytes + 2).to(tl.int32)
            fourth, upper = tl.load(level_bytes + 3).to(tl.int32), (fields >> 1) & _EACH_BYTE
            words += upper * (third - first) + (upper & odd) * (fourth - third - second + first)
        words ^= -0x7F7F7F80  # 0x80808080
        levels = tl.join(  # the compiler sees that these are the words' own bytes
            tl.join(words.to(tl.int8), (words >> 16).to(tl.int8)),
            tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)),
        )
        levels = tl.reshape(levels, (words.shape[0], 4 * words.shape[1]))
    return levels
