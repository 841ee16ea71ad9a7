"""The inner loops: a tile's 32 tokens, one a lane, times CHANNELS columns of scalars.

A tile is a run of rows, one row for each feature, each of 32 four-byte lanes. Lanes never mix,
so a token's result cannot depend on its neighbours in the batch.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from latefleet.simd.target import FEATURES
from latefleet.simd.vectors import (
    I16,
    I32,
    I64,
    LANES,
    broadcast,
    call,
    emit_prefetch,
    fetch,
    put,
    shuffle,
)

ROW = 4 * LANES  # bytes
CHANNELS = 8
GROUP = 6 if "avx512vnni" in FEATURES else 4  # integer operands are padded to whole groups

_WIDE = "avx512bw" in FEATURES
_REGISTER_LANES = 16 if _WIDE else 8 if "avx2" in FEATURES else 4
_REGISTER_CHANNELS = 8 if _WIDE else 4  # their sums, two registers each, stay in registers
_WORDS = ir.VectorType(I32, _REGISTER_LANES)
_HALVES = ir.VectorType(I16, 2 * _REGISTER_LANES)
_FLOATS = ir.VectorType(ir.FloatType(), _REGISTER_LANES)
_PREFETCH_BYTES = 6144

# Winograd's inner product trades a multiplication for two additions:
#     a0*w0 + a1*w1 = (a0 + w1) * (a1 + w0) - a0*a1 - w0*w1
# We call this folding. The last two terms are summed beforehand, per token and per channel. A
# group's first four features are folded on AMD Zen other than Zen 3, which has units that can add
# but not multiply. Integer sums are exact, so the result is the same either way.
_, _CPU, _ = cpu_target.target_context.codegen().magic_tuple()
_FOLDS = "avx2" in FEATURES and _CPU.startswith("znver") and _CPU != "znver3"


def _at(builder: Any, base: Any, offset: int) -> Any:
    return builder.add(base, I64(offset))


def _cover(builder: Any, tokens: Any, emit_block: Callable[[list[Any], Any], None]) -> None:
    """Covers a tile's first `tokens` lanes and all CHANNELS with blocks that fit the registers.

    `emit_block` takes the byte offsets of one or two registers in a row, and its first channel.
    """
    with (
        cgutils.for_range_slice(builder, I64(0), tokens, I64(2 * _REGISTER_LANES)) as (lane, _),
        cgutils.for_range(builder, I64(CHANNELS // _REGISTER_CHANNELS)) as part,
    ):
        offset = builder.mul(lane, I64(4))
        channel = builder.mul(part.index, I64(_REGISTER_CHANNELS))
        needs_two = builder.icmp_signed(">", tokens, _at(builder, lane, _REGISTER_LANES))
        with builder.if_else(needs_two) as (two, one):
            with two:
                emit_block([offset, _at(builder, offset, 4 * _REGISTER_LANES)], channel)
            with one:
                emit_block([offset], channel)


def _sum_addresses(builder: Any, base: Any, offsets: list[Any], channel: Any) -> list[list[Any]]:
    """The addresses of a block's sums in [CHANNELS, 32], as [channel][register]."""
    first = builder.add(base, builder.mul(channel, I64(ROW)))
    rows = [_at(builder, first, number * ROW) for number in range(_REGISTER_CHANNELS)]
    return [[builder.add(row, offset) for offset in offsets] for row in rows]


def _add_pairs(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """sums += each lane's two int16 products."""
    if "avx512vnni" in FEATURES:
        left, right = (builder.bitcast(halves, _WORDS) for halves in (left, right))
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", _WORDS, sums, left, right)
    if "avx2" in FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if _WIDE else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, call(builder, name, _WORDS, left, right))
    # The two products keep separate sums, which is the shape of Arm's widening multiply-add.
    left, right = (builder.sext(halves, sums.type) for halves in (left, right))
    return builder.add(sums, builder.mul(left, right))


@intrinsic
def integer_product(typer: Any, tile: Any, block: Any, groups: Any, tokens: Any, out: Any) -> Any:
    """Writes int32 [CHANNELS, 32] to `out`; lanes from `tokens` on may be left as they were.

    `tile` is int32 [rows, 32] and `block` is int32 [rows, CHANNELS]. In both, row 0 is the term
    that folding subtracts, and each word of the `groups * GROUP / 2` others is two int16 features.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile, block, groups, tokens, out = args
        pairs = GROUP // 2 if _FOLDS else 1  # rows read in one turn of the loop
        kind = _WORDS if "avx2" in FEATURES else ir.VectorType(I32, 2 * _REGISTER_LANES)

        def emit_block(offsets: list[Any], channel: Any) -> None:
            def lanes(row: Any, form: Any) -> list[Any]:
                start = builder.add(tile, builder.mul(row, I64(ROW)))
                return [fetch(builder, builder.add(start, offset), form) for offset in offsets]

            def weights_at(row: Any) -> Any:
                word = builder.add(builder.mul(row, I64(CHANNELS)), channel)
                return builder.add(block, builder.mul(word, I64(4)))

            def weight(row: Any, number: int, form: Any) -> Any:
                word = fetch(builder, _at(builder, weights_at(row), 4 * number), I32)
                return builder.bitcast(broadcast(builder, word, _REGISTER_LANES), form)

            def start(number: int, token_terms: Any) -> Any:
                terms = builder.add(token_terms, weight(I64(0), number, _WORDS))
                first = builder.neg(terms) if _FOLDS else kind(None)
                return cgutils.alloca_once_value(builder, first)

            sums = [
                [start(number, terms) for terms in lanes(I64(0), _WORDS)]
                for number in range(_REGISTER_CHANNELS)
            ]
            with cgutils.for_range(builder, builder.mul(groups, I64(GROUP // 2 // pairs))) as turn:
                first = builder.mul(turn.index, I64(pairs))
                rows = [_at(builder, first, 1 + pair) for pair in range(pairs)]
                # A lone query reads each weight once, from main memory.
                for line in range(0, pairs * 4 * CHANNELS, 64):
                    emit_prefetch(builder, _at(builder, weights_at(first), _PREFETCH_BYTES + line))
                registers = list(zip(*(lanes(row, _HALVES) for row in rows), strict=True))
                for number, slots in enumerate(sums):
                    w = [weight(row, number, _HALVES) for row in rows]
                    for slot, a in zip(slots, registers, strict=True):
                        total = builder.load(slot)
                        if _FOLDS:
                            folded = builder.add(a[0], w[1]), builder.add(a[1], w[0])
                            total = _add_pairs(builder, total, *folded)
                        if pairs % 2:
                            total = _add_pairs(builder, total, a[-1], w[-1])
                        builder.store(total, slot)
            for slots, cells in zip(
                sums, _sum_addresses(builder, out, offsets, channel), strict=True
            ):
                for slot, cell in zip(slots, cells, strict=True):
                    put(builder, cell, _merge_pairs(builder, builder.load(slot)))

        _cover(builder, tokens, emit_block)

    return types.void(*[types.int64] * 5), emit


def _merge_pairs(builder: Any, sums: Any) -> Any:
    if sums.type == _WORDS:
        return sums
    even, odd = (shuffle(builder, sums, sums, range(at, sums.type.count, 2)) for at in (0, 1))
    return builder.add(even, odd)


def _float_product(step_bytes: int, channel_bytes: int) -> Any:
    """out[c] = start[c] + the sum over steps s of rows[s] * scalars[s, c], in order of s."""

    def product(typer: Any, rows: Any, scalars: Any, steps: Any, start: Any, out: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            rows, scalars, steps, start, out = args
            multiply_add = f"llvm.fmuladd.v{_REGISTER_LANES}f32"

            def emit_block(offsets: list[Any], channel: Any) -> None:
                sums = [
                    [cgutils.alloca_once_value(builder, fetch(builder, at, _FLOATS)) for at in row]
                    for row in _sum_addresses(builder, start, offsets, channel)
                ]
                column = builder.add(scalars, builder.mul(channel, I64(channel_bytes)))
                with cgutils.for_range(builder, steps) as step:
                    row = builder.add(rows, builder.mul(step.index, I64(ROW)))
                    first = builder.add(column, builder.mul(step.index, I64(step_bytes)))
                    lanes = [fetch(builder, builder.add(row, at), _FLOATS) for at in offsets]
                    for number, slots in enumerate(sums):
                        at = _at(builder, first, number * channel_bytes)
                        scalar = fetch(builder, at, _FLOATS.element)
                        factor = broadcast(builder, scalar, _REGISTER_LANES)
                        for slot, values in zip(slots, lanes, strict=True):
                            operands = values, factor, builder.load(slot)
                            builder.store(call(builder, multiply_add, _FLOATS, *operands), slot)
                for slots, cells in zip(
                    sums, _sum_addresses(builder, out, offsets, channel), strict=True
                ):
                    for slot, cell in zip(slots, cells, strict=True):
                        put(builder, cell, builder.load(slot))

            _cover(builder, I64(LANES), emit_block)

        return types.void(*[types.int64] * 5), emit

    return intrinsic(product)


# The scalars are another tile. Either its features are summed over and CHANNELS of its tokens
# come out (queries times keys), or the reverse (attention weights times values).
product_over_features = _float_product(step_bytes=ROW, channel_bytes=4)
product_over_tokens = _float_product(step_bytes=4, channel_bytes=ROW)
