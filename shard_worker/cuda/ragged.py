"""How a Triton program loops over documents of unequal lengths, in the prune and the rescore.

Its tile has one row for each of the next TOKENS vectors of DOCUMENTS documents. Each row keeps its
own maxima in registers, and a document's rows are reduced only once, at the end.
"""

import torch
import triton
import triton.language as tl

from shard_worker.cuda.queries import LANES
from shard_worker.cuda.tables import Tables

_ROWS = 64  # what one tensor-core instruction of an H100 takes


def tiling(tables: Tables, ordinals: torch.Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid for `ordinals` [batch, count], and the tile. Short documents share a program."""
    mean = len(tables.stored.codes) // len(tables.lengths)
    tokens = min(triton.next_power_of_2(max(mean // 2, 4)), _ROWS)
    tile = {"DOCUMENTS": _ROWS // tokens, "TOKENS": tokens, "LANES": LANES}
    return (triton.cdiv(ordinals.shape[1], tile["DOCUMENTS"]), len(ordinals)), tile


@triton.jit
def locate_vectors(
    ordinals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    count: tl.tensor,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each tile row: its first vector, and how many its document has from there on."""
    tile_rows = tl.arange(0, DOCUMENTS * TOKENS)
    slots = tl.program_id(0) * DOCUMENTS + tile_rows // TOKENS
    ordinal = tl.load(ordinals + tl.program_id(1).to(tl.int64) * count + slots, slots < count, -1)
    first = tl.load(starts + ordinal, ordinal >= 0, 0) + tile_rows % TOKENS
    return first, tl.load(lengths + ordinal, ordinal >= 0, 0) - tile_rows % TOKENS


@triton.jit
def store_sums(
    out: tl.tensor,
    best: tl.tensor,
    least: tl.tensor,
    count: tl.tensor,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each document's maxima, summed. Those below `least` count as 0."""
    maxima = tl.max(tl.reshape(best, (DOCUMENTS, TOKENS, LANES)), 1)
    sums = tl.sum(tl.where(maxima >= least, maxima, 0), 1)
    slots = tl.program_id(0) * DOCUMENTS + tl.arange(0, DOCUMENTS)
    tl.store(out + tl.program_id(1).to(tl.int64) * count + slots, sums, slots < count)
