"""How a Triton program loops over documents of unequal lengths, in the prune and the rescore.

Its tile has one row for each of the next TOKENS vectors of DOCUMENTS documents. Each row keeps its
own maxima in registers, and a document's rows are reduced only once, at the end.
"""

import triton
import triton.language as tl

from shard_worker.cuda.kernels.queries import LANES
from shard_worker.cuda.kernels.ranking import LAST, Ranked
from shard_worker.cuda.kernels.tiles import Tile
from shard_worker.cuda.tables import Tables


def tiling(tables: Tables, ranked: Ranked, tile: Tile) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the kernel's options. Short documents share a program."""
    batch, capacity = ranked.keys.shape
    tokens = min(triton.next_power_of_2(max(tables.usual_length // 2, 4)), tile.rows)
    shape = {"DOCUMENTS": tile.rows // tokens, "TOKENS": tokens, "LANES": LANES}
    programs = min(triton.cdiv(capacity, shape["DOCUMENTS"]), tile.programs_each(batch))
    return (programs, batch), shape | {"num_warps": tile.warps, "num_stages": 1}


@triton.jit
def locate_vectors(
    keys: tl.tensor,
    count: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    DOCUMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each tile row: its first vector, and how many its document has from there on."""
    tile_rows = tl.arange(0, DOCUMENTS * TOKENS)
    live = tile_rows // TOKENS < count
    ordinal = ~tl.load(keys + tile_rows // TOKENS, live, 0) & LAST
    first = tl.load(starts + ordinal, live, 0) + tile_rows % TOKENS
    return first, tl.load(lengths + ordinal, live, 0) - tile_rows % TOKENS


@triton.jit
def maxima(
    best: tl.tensor, DOCUMENTS: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """[DOCUMENTS, LANES], from those of the tile's rows."""
    return tl.max(tl.reshape(best, (DOCUMENTS, TOKENS, LANES)), 1)
