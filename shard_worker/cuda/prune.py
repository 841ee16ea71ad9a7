"""Prune: MaxSim on centroid scores alone, one row of the probe's table for each vector."""

import torch
import triton
import triton.language as tl

from shard_worker.cuda.probe import NO_SCORE, TABLE_SCALE
from shard_worker.cuda.ragged import locate_vectors, store_sums, tiling
from shard_worker.cuda.tables import Tables


def table_threshold(threshold: float, norms: torch.Tensor) -> torch.Tensor:
    """int32 [batch, 1]: the least table entry that counts."""
    least = (threshold * TABLE_SCALE / norms).ceil().clamp(NO_SCORE.value + 1, -NO_SCORE.value)
    return least.int() if threshold > -1 else least.int().fill_(NO_SCORE.value + 1)


def centroid_max_sim(
    tables: Tables, table: torch.Tensor, ordinals: torch.Tensor, least: torch.Tensor
) -> torch.Tensor:
    """int32 scores in the table's units, for `ordinals` [batch, count]. Ordinal -1 scores 0."""
    out = ordinals.new_empty(ordinals.shape)
    grid, tile = tiling(tables, ordinals)
    _centroid_max_sim[grid](
        ordinals.contiguous(),
        tables.starts,
        tables.lengths,
        tables.stored.codes,
        table,
        least,
        out,
        ordinals.shape[1],
        table.shape[1],
        **tile,
    )
    return out


@triton.jit(do_not_specialize=["count", "height"])
def _centroid_max_sim(
    ordinals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    least: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query = tl.program_id(1).to(tl.int64)
    first, left = locate_vectors(ordinals, starts, lengths, count, DOCUMENTS, TOKENS)
    lanes = table + query * height * LANES + tl.arange(0, LANES)[None, :]
    best = tl.full((DOCUMENTS * TOKENS, LANES), NO_SCORE, tl.int32)
    for done in range(0, tl.max(left, 0), TOKENS):
        live = done < left
        cells = tl.load(codes + first + done, live, 0)
        scores = tl.load(lanes + cells[:, None] * LANES, live[:, None], NO_SCORE)
        best = tl.maximum(best, scores.to(tl.int32))
    store_sums(out, best, tl.load(least + query), count, DOCUMENTS, TOKENS, LANES)
