# mypy: disable-error-code="call-arg, var-annotated"
"""Lane-wise float32 arithmetic, up to the exponential and GELU."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from latefleet.simd.target import inner
from latefleet.simd.vectors import LANES, Vector, call, load, minimum, multiply_add, read, splat

# Adding this rounds a float to a whole number and leaves that number in the sum's low bits.
ROUNDER = 1.5 * 2**23
_FLOATS = Vector(types.float32)


@intrinsic
def divide(typer: Any, left: Any, right: Any) -> Any:
    return _FLOATS(_FLOATS, _FLOATS), lambda context, builder, _, args: builder.fdiv(*args)


def _unary(name: str) -> Any:
    def operation(typer: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return call(builder, f"llvm.{name}.v{LANES}f32", args[0].type, *args)

        return _FLOATS(_FLOATS), emit

    return intrinsic(operation)


square_root = _unary("sqrt")
magnitude = _unary("fabs")


@intrinsic
def reinterpret(typer: Any, vector: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.dtype)(vector, dtype), emit


@inner
def floats(value: float) -> Any:
    return splat(value, np.float32)


@inner
def row_at(address: int) -> Any:
    return load(address, np.float32)


@inner
def element(array: int, index: int) -> Any:
    """One float of an array, in every lane."""
    return splat(read(array + 4 * index, np.float32), np.float32)


@intrinsic
def larger(typer: Any, left: Any, right: Any) -> Any:
    """A maximum in one instruction. One that handles NaN takes three."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return _FLOATS(_FLOATS, _FLOATS), emit


@inner
def exp2(power: Any) -> Any:
    """2 ** power for power <= 0, within 4e-6 relative. The floor keeps denormals away."""
    power = larger(power, floats(-60.0))
    rounded = power + floats(ROUNDER)
    x = (power - (rounded - floats(ROUNDER))) * floats(np.log(2.0))
    series = multiply_add(x, floats(1 / 120), floats(1 / 24))
    for coefficient in (1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, x, floats(coefficient))
    exponent = reinterpret(rounded, np.int32) * splat(1 << 23, np.int32)
    return reinterpret(reinterpret(series, np.int32) + exponent, np.float32)


@inner
def gelu(x: Any) -> Any:
    """max(x, 0) - |x| * erfc(|x| / sqrt 2) / 2, with erfc by Abramowitz and Stegun's 7.1.28."""
    size = minimum(magnitude(x), floats(8.0))
    z = size * floats(0.5**0.5)
    base = multiply_add(z, floats(0.0000430638), floats(0.0002765672))
    for coefficient in (0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1.0):
        base = multiply_add(base, z, floats(coefficient))
    for _ in range(4):
        base = base * base
    return multiply_add(divide(size, base), floats(-0.5), larger(x, floats(0.0)))
