"""Rescore: decompression and MaxSim fused, so that neither result is written to GPU memory.

Tensor cores multiply half-precision numbers exactly and add in float32. So with each factor split
into a high and a low half, three products give float32's accuracy.
"""

from math import gcd

import triton
import triton.language as tl

from latefleet.simd.dots import ROW_SCALE
from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.queries import QUERY_SCALE, Queries
from shard_worker.cuda.kernels.ragged import locate_vectors, maxima, tiling
from shard_worker.cuda.kernels.ranking import Ranked, scored
from shard_worker.cuda.tables import Tables

_LONG = 512  # vectors of a document


def max_sim(tables: Tables, queries: Queries, ranked: Ranked) -> None:
    """Replaces the scores in the keys."""
    tile = tiles.current.rescoring if tables.usual_length < _LONG else tiles.current.rescoring_long
    grid, options = tiling(tables, ranked, tile)
    plane = tables.centroids.shape[1] * tables.nbits // 8
    _max_sim[grid](
        *ranked,
        tables.starts,
        tables.lengths,
        *tables.stored,
        tables.centroids if tables.fine_centroids is None else tables.fine_centroids,
        tables.levels,
        tables.weight_values,
        queries.high,
        queries.low,
        queries.norms,
        ranked.keys.shape[1],
        queries.blocks,
        NBITS=tables.nbits,
        WIDTH=tables.stored.residuals.shape[1],
        PLANE=plane,
        STEP=gcd(plane, tile.columns),
        ROW_SCALE=ROW_SCALE,
        QUERY_SCALE=QUERY_SCALE,
        **options,
    )


@triton.jit(do_not_specialize=["capacity", "blocks"])
def _max_sim(
    keys: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tensor,
    weights: tl.tensor,
    residuals: tl.tensor,
    centroids: tl.tensor,
    levels: tl.tensor,
    weight_values: tl.tensor,
    query_high: tl.tensor,
    query_low: tl.tensor,
    norms: tl.tensor,
    capacity: tl.tensor,
    blocks: tl.tensor,
    NBITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANE: tl.constexpr,
    STEP: tl.constexpr,
    ROW_SCALE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query, slots = tl.program_id(1).to(tl.int64), tl.arange(0, DOCUMENTS)
    count = tl.load(counts + query).to(tl.int32)
    for slot in range(tl.program_id(0) * DOCUMENTS, count, tl.num_programs(0) * DOCUMENTS):
        own, total = keys + query * capacity + slot, tl.full((DOCUMENTS,), 0, tl.float64)
        first, left = locate_vectors(own, count - slot, starts, lengths, DOCUMENTS, TOKENS)
        for block in range(blocks):
            lanes = (query * blocks + block) * LANES + tl.arange(0, LANES)[None, :]
            best = tl.full((DOCUMENTS * TOKENS, LANES), -float("inf"), tl.float32)
            for done in range(0, tl.max(left, 0), TOKENS):
                live, rows = (done < left)[:, None], (first + done)[:, None]
                code = tl.load(codes + rows, live, 0).to(tl.int64)
                w_c = tl.load(weights + 2 * rows, live, 0).to(tl.int32)
                w_r = tl.load(weights + 2 * rows + 1, live, 0).to(tl.int32)
                sums = _products(
                    centroids + code * (PLANE * 8 // NBITS),
                    tl.load(weight_values + w_c),
                    residuals + rows * WIDTH,
                    tl.load(weight_values + 256 + w_r) * ROW_SCALE,
                    levels,
                    live,
                    query_high + lanes * (PLANE * 8 // NBITS),
                    query_low + lanes * (PLANE * 8 // NBITS),
                    NBITS,
                    WIDTH,
                    PLANE,
                    STEP,
                )
                best = tl.maximum(best, tl.where(live, sums, -float("inf")))
            best = maxima(best, DOCUMENTS, TOKENS, LANES)
            total += tl.sum(tl.where(best > -float("inf"), best, 0), 1).to(tl.float64)
        scores = (total * tl.load(norms + query) / (QUERY_SCALE * ROW_SCALE)).to(tl.float32)
        key = tl.load(own + slots, slots < count - slot, 0)
        tl.store(own + slots, scored(key, scores), slots < count - slot)


@triton.jit
def _products(
    centroid: tl.tensor,
    w_c: tl.tensor,
    residual: tl.tensor,
    w_r: tl.tensor,
    levels: tl.tensor,
    live: tl.tensor,
    query_high: tl.tensor,
    query_low: tl.tensor,
    NBITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Of [rows, 1] stored vectors with [1, lanes] query vectors."""
    if NBITS < 4:  # few enough to choose among in registers
        level0, level1 = w_r * tl.load(levels), w_r * tl.load(levels + 1)
    if NBITS == 2:
        level2, level3 = w_r * tl.load(levels + 2), w_r * tl.load(levels + 3)
    sums = tl.full((centroid.shape[0], query_high.shape[1]), 0, tl.float32)
    for start in range(0, PLANE, STEP):
        columns = start + tl.arange(0, STEP)
        inside = live & (columns[None, :] < WIDTH)
        packed = tl.load(residual + columns[None, :], inside, 0).to(tl.int32)
        for plane in tl.static_range(8 // NBITS):
            if NBITS == 4:
                level = w_r * tl.load(levels + ((packed >> (plane * NBITS)) & 15))
            else:
                odd = (packed & (1 << (plane * NBITS))) != 0
                level = tl.where(odd, level1, level0)
            if NBITS == 2:
                upper = (packed & (2 << (plane * NBITS))) != 0
                level = tl.where(upper, tl.where(odd, level3, level2), level)
            dims = plane * PLANE + columns
            vectors = w_c * tl.load(centroid + dims[None, :]).to(tl.float32) + level
            high, query = vectors.to(tl.float16), tl.load(query_high + dims[:, None])
            sums = tl.dot(high, query, sums)
            sums = tl.dot((vectors - high.to(tl.float32)).to(tl.float16), query, sums)
            sums = tl.dot(high, tl.load(query_low + dims[:, None]), sums)
    return sums
