"""A batch of queries as the kernels read it: in blocks of 32 vectors, one in each lane."""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

LANES = 32
QUERY_SCALE = 256  # keeps the low halves clear of half precision's smallest numbers
_MARGIN = tl.constexpr(1.5)  # steps a vector: 3.7 standard deviations, even if all err alike


class Queries(NamedTuple):
    """Rotated, and scaled so that a query's longest vector has length QUERY_SCALE."""

    high: torch.Tensor  # float16 [batch, blocks, LANES, padded]
    low: torch.Tensor  # float16, what rounding to `high` lost
    live: torch.Tensor  # int8 [batch, blocks, LANES]: not padding, nor a zero vector
    norms: torch.Tensor  # float32 [batch]: of the longest vector
    counts: torch.Tensor  # int64 [batch]: live vectors

    @property
    def blocks(self) -> int:
        return self.high.shape[1]


class RoundedQueries(NamedTuple):
    """Each vector is about its step times its components."""

    components: torch.Tensor  # int8 [batch, blocks, LANES, padded]
    steps: torch.Tensor  # float32 [batch, blocks, LANES]
    margins: torch.Tensor  # float32 [batch]: rounding seldom moves two scores further apart


def prepare(
    vectors: torch.Tensor,
    firsts: torch.Tensor,
    tokens: torch.Tensor,
    blocks: int,
    rotation: torch.Tensor,
) -> Queries:
    """Each query is `tokens` of the float32 [vectors, dim], from its first on."""
    batch, (dim, padded) = len(tokens), rotation.shape
    high = vectors.new_empty((batch, blocks, LANES, padded), dtype=torch.float16)
    live = vectors.new_empty((batch, blocks, LANES), dtype=torch.int8)
    norms, counts = vectors.new_empty(batch), torch.empty_like(tokens)
    queries, step = Queries(high, torch.empty_like(high), live, norms, counts), gcd(padded, 32)
    _prepare[batch, blocks, padded // step](
        vectors, firsts, tokens, rotation, *queries, QUERY_SCALE, dim, padded, step, LANES
    )
    return queries


def rounded(queries: Queries) -> RoundedQueries:
    high, norms = queries.high, queries.norms
    (batch, blocks, _, padded), steps = high.shape, norms.new_empty(high.shape[:3])
    out = RoundedQueries(torch.empty_like(high, dtype=torch.int8), steps, torch.empty_like(norms))
    _round[batch,](high, norms, *out, blocks, QUERY_SCALE, padded, gcd(padded, 128), LANES)
    return out


@triton.jit
def _prepare(
    vectors: tl.tensor,
    firsts: tl.tensor,
    tokens: tl.tensor,
    rotation: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    live: tl.tensor,
    norms: tl.tensor,
    counts: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query, lanes, steps = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, STEP)
    own, length = vectors + tl.load(firsts + query) * DIM, tl.load(tokens + query)
    # In float64, where no finite float32 overflows.
    longest, alive = tl.full((LANES,), 1e-76, tl.float64), tl.full((LANES,), 0, tl.int32)
    slots = (query.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * LANES + lanes
    for block in range(tl.num_programs(1)):
        rows = (block * LANES + lanes)[:, None]
        squares = tl.full((LANES, STEP), 0, tl.float64)
        for first in range(0, DIM, STEP):
            dims = first + steps[None, :]
            values = tl.load(own + rows * DIM + dims, (rows < length) & (dims < DIM), 0)
            squares += values.to(tl.float64) * values.to(tl.float64)
        sums = tl.sum(squares, 1)
        longest, alive = tl.maximum(longest, sums), alive + (sums > 0).to(tl.int32)
        if block == tl.program_id(1):
            tl.store(live + slots, (sums > 0).to(tl.int8))
    norm = tl.sqrt(tl.max(longest))
    tl.store(norms + query, norm.to(tl.float32))
    tl.store(counts + query, tl.sum(alive))

    rows = (tl.program_id(1) * LANES + lanes)[:, None]
    columns = tl.program_id(2) * STEP + steps[None, :]
    rotated = tl.full((LANES, STEP), 0, tl.float32)
    for first in range(0, DIM, STEP):
        dims = first + steps
        inside = (rows < length) & (dims[None, :] < DIM)
        values = tl.load(own + rows * DIM + dims[None, :], inside, 0).to(tl.float64)
        turn = tl.load(rotation + dims[:, None] * PADDED + columns, dims[:, None] < DIM, 0)
        scaled = (values * (SCALE / norm)).to(tl.float32)
        rotated = tl.dot(scaled, turn, rotated, input_precision="ieee")
    halves, at = rotated.to(tl.float16), slots[:, None] * PADDED + columns
    tl.store(high + at, halves)
    tl.store(low + at, (rotated - halves.to(tl.float32)).to(tl.float16))


@triton.jit(do_not_specialize=["blocks"])
def _round(
    high: tl.tensor,
    norms: tl.tensor,
    components: tl.tensor,
    steps: tl.tensor,
    margins: tl.tensor,
    blocks: tl.tensor,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    query, total = tl.program_id(0).to(tl.int64), tl.full((LANES,), 0, tl.float32)
    for block in range(blocks):
        lanes = (query * blocks + block) * LANES + tl.arange(0, LANES)
        at = lanes[:, None] * PADDED + tl.arange(0, RUN)[None, :]
        largest = tl.full((LANES,), 0, tl.float32)
        for first in range(0, PADDED, RUN):
            largest = tl.maximum(
                largest, tl.max(tl.abs(tl.load(high + at + first).to(tl.float32)), 1)
            )
        scale = 127 / tl.maximum(largest, 1e-9)[:, None]
        for first in range(0, PADDED, RUN):
            values = tl.floor(tl.load(high + at + first).to(tl.float32) * scale + 0.5)
            tl.store(components + at + first, values.to(tl.int8))
        step = largest / (127 * SCALE) * tl.load(norms + query)
        tl.store(steps + lanes, step)
        total += step
    tl.store(margins + query, tl.sum(total) * _MARGIN)
