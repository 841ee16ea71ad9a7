"""The documents that a query may find, as a bit for each ordinal. Queries hold masks by address."""

import numpy as np
import torch
import triton
import triton.language as tl

from shard_worker.cuda.kernels import tiles


def make_mask(allowed: np.ndarray, rows: torch.Tensor, first_row: int) -> torch.Tensor:
    """`allowed` is a bitset of rows. `rows` has each ordinal's, from `first_row` up."""
    own = allowed.view(np.int32)[first_row // 32 : triton.cdiv(first_row + len(rows), 32)]
    mask, words = rows.new_empty(len(rows) // 32 + 1), tiles.current.sweeping.columns
    _reorder[triton.cdiv(len(mask), words),](
        torch.tensor(own, device=rows.device), rows, mask, first_row // 32, len(rows), words
    )
    return mask


@triton.jit
def is_allowed(address: tl.tensor, ordinals: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The address 0 allows all."""
    mask = address.to(tl.pointer_type(tl.int32))
    words = tl.load(mask + (ordinals >> 5), live & (address != 0), -1)
    return live & (((words >> (ordinals & 31)) & 1) != 0)


@triton.jit(do_not_specialize=["skipped", "documents"])
def _reorder(
    bits: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    skipped: tl.tensor,
    documents: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    words, places = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)[None, :]
    ordinals = words[:, None].to(tl.int64) * 32 + places
    row = tl.load(rows + ordinals, ordinals < documents, 0)
    own = tl.load(bits + ((row >> 5) - skipped), ordinals < documents, 0)
    tl.store(mask + words, tl.sum(((own >> (row & 31)) & 1) << places, 1), words <= documents // 32)
