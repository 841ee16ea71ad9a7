"""Prune: MaxSim on centroid scores alone, one row of the probe's table for each vector."""

import torch
import triton
import triton.language as tl

from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.probe import NO_SCORE, TABLE_SCALE
from shard_worker.cuda.kernels.queries import Queries
from shard_worker.cuda.kernels.ragged import locate_vectors, sum_maxima, tiling
from shard_worker.cuda.kernels.ranking import EMPTY, LAST, Ranked
from shard_worker.cuda.tables import Tables


def centroid_max_sim(
    tables: Tables,
    table: torch.Tensor,
    queries: Queries,
    block: int,
    ranked: Ranked,
    thresholds: torch.Tensor,
) -> None:
    """Adds one block's scores to the keys, in the table's units. The first replaces theirs.

    The last drops the documents that score nothing, if the query's float64 threshold is above -1.
    """
    grid, options = tiling(tables, ranked, tiles.current.pruning)
    _centroid_max_sim[grid](
        *ranked,
        tables.starts,
        tables.lengths,
        tables.stored.codes,
        table,
        thresholds,
        queries.norms,
        ranked.keys.shape[1],
        table.shape[1],
        block,
        queries.blocks,
        SCALE=TABLE_SCALE,
        **options,
    )


@triton.jit(do_not_specialize=["capacity", "height", "block", "blocks"])
def _centroid_max_sim(
    keys: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    thresholds: tl.tensor,
    norms: tl.tensor,
    capacity: tl.tensor,
    height: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    SCALE: tl.constexpr,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query, slots = tl.program_id(1).to(tl.int64), tl.arange(0, DOCUMENTS)
    count, threshold = tl.load(counts + query).to(tl.int32), tl.load(thresholds + query)
    least = tl.ceil(threshold.to(tl.float32) * SCALE / tl.load(norms + query))
    least = tl.minimum(tl.maximum(least, NO_SCORE + 1), -NO_SCORE).to(tl.int32)
    least = tl.where(threshold > -1, least, NO_SCORE + 1)
    lanes = table + query * height * LANES + tl.arange(0, LANES)[None, :]
    for slot in range(tl.program_id(0) * DOCUMENTS, count, tl.num_programs(0) * DOCUMENTS):
        own = keys + query * capacity + slot
        first, left = locate_vectors(own, count - slot, starts, lengths, DOCUMENTS, TOKENS)
        best = tl.full((DOCUMENTS * TOKENS, LANES), NO_SCORE, tl.int32)
        cells = tl.load(codes + first, left > 0, 0)
        for done in range(0, tl.max(left, 0), TOKENS):
            scores = tl.load(lanes + cells[:, None] * LANES, (done < left)[:, None], NO_SCORE)
            cells = tl.load(codes + first + done + TOKENS, done + TOKENS < left, 0)
            best = tl.maximum(best, scores.to(tl.int32))
        sums = sum_maxima(best, least, DOCUMENTS, TOKENS, LANES).to(tl.int64)
        key = tl.load(own + slots, slots < count - slot, 0)
        key = tl.where(block > 0, key, key & LAST) + (sums << 32)
        if block == blocks - 1 and threshold > -1:
            key = tl.where((key >> 32) == 0, EMPTY, key)
        tl.store(own + slots, key, slots < count - slot)
