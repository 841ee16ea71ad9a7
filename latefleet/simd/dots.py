"""Dot products in 8-bit integers: a block of 32 unit vectors times a tile of 8 rows.

A row is a unit vector times ROW_SCALE plus ROW_BIAS, as unsigned bytes. Each vector of a block has
one SIMD lane, and is scaled so that its dot product with any row fits 16 bits. Partial sums may
therefore wrap and need no widening. Every instruction set gives the same integers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from latefleet.simd.target import FEATURES, inner
from latefleet.simd.vectors import (
    I8,
    I16,
    I32,
    I64,
    LANES,
    broadcast,
    call,
    concatenate,
    fetch,
    put,
)

TILE = 8
ROW_SCALE = 127
ROW_BIAS = 128
LANE_SCALE = 240
# vpmaddubsw saturates the sum of two products; two components no longer than this cannot reach it.
PAIR_LIMIT = 104
HEADER = LANES * 4  # a packed block starts with one int32 a lane, which cancels ROW_BIAS

# STEP dimensions go in one instruction, a register has _BITS, and _ROWS rows' sums fit registers.
if "avx512vnni" in FEATURES:
    INSTRUCTION, STEP, _BITS, _ROWS = "llvm.x86.avx512.vpdpbusd.512", 4, 512, 8
elif "avxvnni" in FEATURES:
    INSTRUCTION, STEP, _BITS, _ROWS = "llvm.x86.avx512.vpdpbusd.256", 4, 256, 2
elif "avx2" in FEATURES:
    INSTRUCTION, STEP, _BITS, _ROWS = "llvm.x86.avx2.pmadd.ub.sw", 4, 256, 2
elif "dotprod" in FEATURES:
    INSTRUCTION, STEP, _BITS, _ROWS = "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 128, 2
else:
    INSTRUCTION, STEP, _BITS, _ROWS = "", 1, 512, 2
_SIGNED_ROWS = "sdot" in INSTRUCTION
_SPLIT_SUMS = "pmadd" in INSTRUCTION  # a lane's 32 bits are two sums of 16, added at the end
_SUM = I32 if STEP == 4 else I16
_REGISTER_LANES = _BITS // _SUM.width


def padded(dim: int) -> int:
    return -(-dim // LANES) * LANES


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def as_rows(vectors: np.ndarray) -> np.ndarray:
    """int8 [n, dim] as rows: uint8 [n + TILE, padded(dim)], so that a last tile may overrun."""
    count, dim = vectors.shape
    rows = aligned((count + TILE, padded(dim)), np.uint8)
    rows[:count, :dim] = vectors.view(np.uint8)
    rows ^= ROW_BIAS
    return rows


@inner
def lane_scale(vector: np.ndarray) -> float:
    """The largest factor that may be applied to `vector` in a lane."""
    length = np.float32(0)
    widest_pair = np.float32(0)
    for at in range(0, len(vector) - 1, 2):
        pair = vector[at] * vector[at] + vector[at + 1] * vector[at + 1]
        length += pair
        widest_pair = max(widest_pair, pair)
    if len(vector) % 2:
        length += vector[-1] * vector[-1]
        widest_pair = max(widest_pair, vector[-1] * vector[-1])
    return min(LANE_SCALE / np.sqrt(length), PAIR_LIMIT / np.sqrt(widest_pair), 1e18)


@inner
def quantise(vector: np.ndarray, scale: float, out: np.ndarray) -> int:
    """Rounds `vector * scale` into int8 `out`, and returns the sum of the result."""
    factor = np.float32(scale)
    summed = 0
    for at in range(len(vector)):
        out[at] = np.int8(np.rint(vector[at] * factor))
        summed += out[at]
    return summed


@inner
def put_lane(block: np.ndarray, lane: int, words: np.ndarray, summed: int) -> None:
    """Writes a quantised vector into one lane of a block. Both arrays have the dtype WORD."""
    header = HEADER // STEP
    correction = 0 if _SIGNED_ROWS else -ROW_BIAS * summed
    for piece in range(4 // STEP):
        block[lane * (4 // STEP) + piece] = correction >> (8 * STEP * piece)
    for step in range(len(words)):
        block[header + step * LANES + lane] = words[step]


WORD = np.dtype(f"int{8 * STEP}").type


def empty_blocks(blocks: int, dim: int) -> np.ndarray:
    return aligned((blocks, (HEADER + padded(dim) * LANES) // STEP), WORD)


def _multiply_add(builder: Any, sums: Any, word: Any, lanes: Any) -> Any:
    """sums += the STEP bytes of `word` times each lane's STEP bytes."""
    if _SIGNED_ROWS:
        word = builder.xor(word, I32(-0x7F7F7F80))  # takes ROW_BIAS off each byte
    row = broadcast(builder, word, _REGISTER_LANES)
    if not INSTRUCTION:
        product = builder.mul(builder.zext(row, sums.type), builder.sext(lanes, sums.type))
        return builder.add(sums, product)
    if "vpdpbusd" not in INSTRUCTION:
        row, lanes = (builder.bitcast(v, ir.VectorType(I8, _BITS // 8)) for v in (row, lanes))
    if _SPLIT_SUMS:
        halves = ir.VectorType(I16, _BITS // 16)
        products = call(builder, INSTRUCTION, halves, row, lanes)
        return builder.bitcast(builder.add(builder.bitcast(sums, halves), products), sums.type)
    return call(builder, INSTRUCTION, sums.type, sums, row, lanes)


def _emit_rows(builder: Any, rows: list[Any], block: Any, dim: Any) -> list[Any]:
    """The loop over dimensions for a few rows; returns each row's 32 int16 scores."""
    word = ir.IntType(8 * STEP)
    registers = range(0, LANES, _REGISTER_LANES)
    starts = []
    for lane in registers:
        at = builder.add(block, I64(4 * lane))
        start = fetch(builder, at, ir.VectorType(I32, _REGISTER_LANES))
        if _SPLIT_SUMS:
            start = builder.and_(start, start.type([0xFFFF] * _REGISTER_LANES))
        starts.append(builder.trunc(start, ir.VectorType(_SUM, _REGISTER_LANES)))

    entry, loop, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    position = builder.phi(I64)
    position.add_incoming(I64(0), entry)
    sums = [[builder.phi(start.type) for start in starts] for _ in rows]
    step = builder.add(block, builder.add(builder.mul(position, I64(LANES)), I64(HEADER)))
    kind = ir.VectorType(word, _REGISTER_LANES)
    lanes = [fetch(builder, builder.add(step, I64(lane * STEP)), kind) for lane in registers]
    results = []
    for row, row_sums in zip(rows, sums, strict=True):
        piece = fetch(builder, builder.add(row, position), word)
        updated = []
        for running, start, operand in zip(row_sums, starts, lanes, strict=True):
            updated.append(_multiply_add(builder, running, piece, operand))
            running.add_incoming(start, entry)
            running.add_incoming(updated[-1], loop)
        results.append(updated)
    following = builder.add(position, I64(STEP))
    position.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", following, dim), loop, done)
    builder.position_at_end(done)
    scores = [concatenate(builder, row) for row in results]
    if _SPLIT_SUMS:
        scores = [builder.add(row, builder.lshr(row, row.type([16] * LANES))) for row in scores]
    return [builder.trunc(row, ir.VectorType(I16, LANES)) for row in scores]


@intrinsic
def score_tile(typer: Any, rows: Any, stride: Any, block: Any, dim: Any, out: Any) -> Any:
    """Writes int16 [TILE, 32] to `out`: the rows from address `rows` on, times a block's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, stride, block, dim, out = args
        for first in range(0, TILE, _ROWS):
            numbers = range(first, first + _ROWS)
            addresses = [builder.add(rows, builder.mul(stride, I64(row))) for row in numbers]
            for row, scores in enumerate(_emit_rows(builder, addresses, block, dim), first):
                put(builder, builder.add(out, I64(row * LANES * 2)), scores)

    return types.void(*[types.int64] * 5), emit
