"""Rescore: decompression and MaxSim fused, so that neither result is written to GPU memory.

Tensor cores multiply half-precision numbers exactly and add in float32. So with each factor split
into a high and a low half, three products give float32's accuracy, and the first is an estimate.
"""

from math import gcd

import torch
import triton
import triton.language as tl

from latefleet.simd.dots import ROW_SCALE
from shard_worker.cuda.queries import QUERY_SCALE, Block, Queries
from shard_worker.cuda.ragged import locate_vectors, store_sums, tiling
from shard_worker.cuda.tables import Tables


def max_sim(
    tables: Tables, queries: Queries, ordinals: torch.Tensor, *, exact: bool
) -> torch.Tensor:
    """float32 scores for `ordinals` int32 [batch, count]. An ordinal of -1 scores 0."""
    ordinals = ordinals.contiguous()
    total = _block_max_sim(tables, queries.blocks[0], ordinals, exact)
    for block in queries.blocks[1:]:
        total = total.double() + _block_max_sim(tables, block, ordinals, exact)
    return (total / (QUERY_SCALE * ROW_SCALE) * queries.norms).float()


def _block_max_sim(
    tables: Tables, block: Block, ordinals: torch.Tensor, exact: bool
) -> torch.Tensor:
    out = ordinals.new_empty(ordinals.shape, dtype=torch.float32)
    grid, tile = tiling(tables, ordinals)
    plane = tables.centroids.shape[1] * tables.nbits // 8
    _max_sim[grid](
        ordinals,
        tables.starts,
        tables.lengths,
        *tables.stored,
        tables.fine_centroids if exact and tables.fine_centroids is not None else tables.centroids,
        tables.levels,
        tables.weight_values,
        block.high,
        block.low,
        out,
        ordinals.shape[1],
        EXACT=exact,
        NBITS=tables.nbits,
        WIDTH=tables.stored.residuals.shape[1],
        PLANE=plane,
        STEP=gcd(plane, 32),
        ROW_SCALE=ROW_SCALE,
        **tile,
        num_stages=1,  # the loads are gathers, so other programs hide their wait best
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _max_sim(
    ordinals: tl.tensor,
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
    out: tl.tensor,
    count: tl.tensor,
    EXACT: tl.constexpr,
    NBITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANE: tl.constexpr,
    STEP: tl.constexpr,
    ROW_SCALE: tl.constexpr,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    padded = PLANE * 8 // NBITS
    first, left = locate_vectors(ordinals, starts, lengths, count, DOCUMENTS, TOKENS)
    lanes = (tl.program_id(1).to(tl.int64) * LANES + tl.arange(0, LANES)[None, :]) * padded
    if NBITS < 4:  # few enough to choose among in registers
        level0, level1 = tl.load(levels), tl.load(levels + 1)
    if NBITS == 2:
        level2, level3 = tl.load(levels + 2), tl.load(levels + 3)

    best = tl.full((DOCUMENTS * TOKENS, LANES), -float("inf"), tl.float32)
    for done in range(0, tl.max(left, 0), TOKENS):
        live, vector_rows = (done < left)[:, None], (first + done)[:, None]
        centroid = centroids + tl.load(codes + vector_rows, live, 0).to(tl.int64) * padded
        w_c = tl.load(weight_values + tl.load(weights + 2 * vector_rows, live, 0).to(tl.int32))
        w_r = tl.load(
            weight_values + 256 + tl.load(weights + 2 * vector_rows + 1, live, 0).to(tl.int32)
        )
        w_r *= ROW_SCALE
        sums = tl.full((DOCUMENTS * TOKENS, LANES), 0, tl.float32)
        for start in range(0, PLANE, STEP):
            columns = start + tl.arange(0, STEP)
            inside = live & (columns[None, :] < WIDTH)
            packed = tl.load(residuals + vector_rows * WIDTH + columns[None, :], inside, 0).to(
                tl.int32
            )
            for plane in tl.static_range(8 // NBITS):
                if NBITS == 4:
                    level = tl.load(levels + ((packed >> (plane * NBITS)) & 15))
                else:
                    odd = (packed & (1 << (plane * NBITS))) != 0
                    level = tl.where(odd, level1, level0)
                if NBITS == 2:
                    upper = (packed & (2 << (plane * NBITS))) != 0
                    level = tl.where(upper, tl.where(odd, level3, level2), level)
                dims = plane * PLANE + columns
                vectors = w_c * tl.load(centroid + dims[None, :]).to(tl.float32) + w_r * level
                high = vectors.to(tl.float16)
                query_at = lanes + dims[:, None]
                query = tl.load(query_high + query_at)
                sums = tl.dot(high, query, sums)
                if EXACT:
                    sums = tl.dot((vectors - high.to(tl.float32)).to(tl.float16), query, sums)
                    sums = tl.dot(high, tl.load(query_low + query_at), sums)
        best = tl.maximum(best, tl.where(live, sums, -float("inf")))
    store_sums(out, best, -1e30, count, DOCUMENTS, TOKENS, LANES)
