# mypy: disable-error-code="call-arg, var-annotated"
"""Linear layers in 16-bit integers.

Every token and every weight row is scaled up as far as LENGTH and PEAK allow, and rounded. By
Cauchy-Schwarz their product then fits 32 bits whatever the values are, so nothing is calibrated
or clipped.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from latefleet.encoder.cpu.functions import (
    ROUNDER,
    divide,
    element,
    floats,
    gelu,
    larger,
    magnitude,
    reinterpret,
    row_at,
    square_root,
)
from latefleet.encoder.cpu.products import CHANNELS, GROUP, ROW, integer_product
from latefleet.simd.target import inner
from latefleet.simd.vectors import (
    I8,
    I32,
    call,
    convert,
    load,
    multiply_add,
    pointer_to,
    prefetch,
    splat,
    store,
)

LENGTH = 46_000.0  # just under the square root of 2**31, leaving room for rounding
PEAK = 16_383.0  # so a feature plus a weight fits 16 bits, as folding (products.py) needs
_MIN_SCALE = 1e-16  # the scale of a zero vector
TASK_CHANNELS = 96
_PREFETCH_LINES = 3  # for each pair of channels that a task finishes
# What becomes of a layer's outputs. The last two combine each even channel with the next.
PLAIN, THEN_GELU, ONTO_TARGET, THEN_GEGLU, THEN_ROTATE = range(5)


class PackedLinear(NamedTuple):
    blocks: np.ndarray  # int32 [blocks, rows, CHANNELS], as integer_product reads them
    scales: np.ndarray  # float32 [blocks * CHANNELS]
    bias: np.ndarray  # float32 [blocks * CHANNELS]


def pack(weight: np.ndarray, bias: np.ndarray) -> PackedLinear:
    """From float32 [outputs, inputs] and [outputs]."""
    outputs, inputs = weight.shape
    blocks, groups = -(-outputs // CHANNELS), -(-inputs // GROUP)
    lengths = np.sqrt(np.einsum("oi,oi->o", weight, weight))
    scales = np.maximum(lengths / LENGTH, np.abs(weight).max(axis=1) / PEAK).clip(_MIN_SCALE)
    whole = np.zeros((blocks * CHANNELS, groups * GROUP), np.int16)
    scaled = weight / scales[:, None]
    whole[:outputs, :inputs] = np.rint(scaled, out=scaled)
    folding = sum(
        np.einsum("og,og->o", whole[:, at::GROUP], whole[:, at + 2 :: GROUP], dtype=np.int32)
        for at in (0, 1)
    )
    words = np.column_stack((folding, whole.view(np.int32))).reshape(blocks, CHANNELS, -1)
    padding = (0, blocks * CHANNELS - outputs)
    return PackedLinear(
        np.ascontiguousarray(words.transpose(0, 2, 1)),
        np.pad(scales, padding),
        np.pad(bias, padding),
    )


def quantised_rows(features: int) -> int:
    """The height of a quantised tile: the scales, the folding terms, then pairs of features."""
    return 2 + -(-features // GROUP) * (GROUP // 2)


@inner
def _round(address: int, factor: Any) -> Any:
    shifted = multiply_add(row_at(address), factor, floats(ROUNDER))
    return reinterpret(shifted, np.int32) - reinterpret(floats(ROUNDER), np.int32)


@inner
def _pair(low: Any, high: Any) -> Any:
    return (low & splat(0xFFFF, np.int32)) | (high * splat(0x10000, np.int32))


@inner
def quantise(source: int, features: int, target: int) -> None:
    """Rounds one tile. The source's rows past `features`, up to a whole GROUP, must be zero."""
    even = odd = peak = floats(0.0)
    for at in range(source, source + features * ROW, 2 * ROW):
        even = multiply_add(row_at(at), row_at(at), even)
        odd = multiply_add(row_at(at + ROW), row_at(at + ROW), odd)
        peak = larger(peak, larger(magnitude(row_at(at)), magnitude(row_at(at + ROW))))
    scale = larger(square_root(even + odd) * floats(1 / LENGTH), peak * floats(1 / PEAK))
    scale = larger(scale, floats(_MIN_SCALE))
    factor = divide(floats(1.0), scale)
    folding = splat(0, np.int32)
    out = target + 2 * ROW
    for at in range(source, source + features * ROW, GROUP * ROW):
        a, b = _round(at, factor), _round(at + ROW, factor)
        c, d = _round(at + 2 * ROW, factor), _round(at + 3 * ROW, factor)
        folding = folding + a * c + b * d
        store(out, _pair(a, b))
        store(out + ROW, _pair(c, d))
        for rest in range(4, GROUP, 2):
            low, high = _round(at + rest * ROW, factor), _round(at + (rest + 1) * ROW, factor)
            store(out + rest // 2 * ROW, _pair(low, high))
        out += GROUP // 2 * ROW
    store(target, scale)
    store(target + ROW, folding)


@intrinsic
def _prefetch_to_write(typer: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = pointer_to(builder, args[0], I8)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(1), I32(3), I32(1))

    return types.void(types.int64), emit


@inner
def _weights_at(step: Any, channel: int) -> int:
    return step.weights + 4 * channel * (1 + (step.features + GROUP - 1) // GROUP * (GROUP // 2))


@inner
def multiply(step: Any, tile: int, first: int, tokens: int, sums: int) -> None:
    """A quantised tile times a task's channels, from `first` on. It writes only to `sums`."""
    groups = (step.features + GROUP - 1) // GROUP
    for start in range(first, min(first + step.stride, step.outputs), CHANNELS):
        out = sums + (start - first) * ROW
        # Another core may hold the rows that `finish` will write.
        share = 2 if step.finish == THEN_GEGLU else 1
        target = tile + step.target + start // share * ROW
        for line in range(target, target + CHANNELS // share * ROW, 64):
            _prefetch_to_write(line)
        integer_product(tile + step.source + ROW, _weights_at(step, start), groups, tokens, out)


@inner
def _output(step: Any, token_scales: Any, channel: int, sums: int) -> Any:
    scale = token_scales * element(step.scales, channel)
    whole = convert(load(sums + channel * ROW, np.int32), np.float32)
    return multiply_add(whole, scale, element(step.bias, channel))


@inner
def finish(step: Any, tile: int, first: int, sums: int, following: int) -> None:
    """Turns the sums that `multiply` made into the layer's outputs.

    Memory would be idle meanwhile, so it prefetches the weights from channel `following` on.
    """
    ahead = _weights_at(step, following)
    target, token_scales = tile + step.target, row_at(tile + step.source)
    sums -= first * ROW
    for channel in range(first, min(first + step.stride, step.outputs), 2):
        even = _output(step, token_scales, channel, sums)
        odd = _output(step, token_scales, channel + 1, sums)
        at = target + channel * ROW
        for _ in range(_PREFETCH_LINES):
            prefetch(ahead)
            ahead += 64
        if step.finish == THEN_GEGLU:
            store(target + channel // 2 * ROW, gelu(even) * odd)
            continue
        if step.finish == THEN_GELU:
            even, odd = gelu(even), gelu(odd)
        elif step.finish == ONTO_TARGET:
            even, odd = even + row_at(at), odd + row_at(at + ROW)
        elif step.finish == THEN_ROTATE and 3 * channel < 2 * step.outputs:  # not the values
            angle = tile + step.extra + channel % step.head * ROW
            cosine, sine = row_at(angle), row_at(angle + ROW)
            even, odd = even * cosine - odd * sine, odd * cosine + even * sine
        store(at, even)
        store(at + ROW, odd)
