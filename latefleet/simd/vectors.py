"""A vector of 32 lanes as a numba type. LLVM splits it into the registers that the CPU has.

Memory is named by plain integer addresses, so one kernel reads any number of mapped files.
Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from latefleet.simd.target import FEATURES

LANES = 32
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Calls an LLVM intrinsic."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def concatenate(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        lanes = range(2 * pieces[0].type.count)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(builder, first, second, lanes) for first, second in pairs]
    return pieces[0]


def pointer_to(builder: Any, address: Any, kind: Any) -> Any:
    """Casts an integer address to a pointer, and marks the function so that this is safe.

    numba inlines a function's IR after machine code has been made from it, which may rewrite an
    address as an offset from null. Without this attribute LLVM then deletes the access.
    """
    set.add(builder.function.attributes, "null_pointer_is_valid")  # not on llvmlite's list
    return builder.inttoptr(address, kind.as_pointer())


def fetch(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(pointer_to(builder, address, kind), align=1, typ=kind)


def put(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer_to(builder, address, value.type), align=1)


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = pointer_to(builder, address, I8)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def _suffix(vector: Vector) -> str:
    kind = "f" if isinstance(vector.dtype, types.Float) else "i"
    return f"v{LANES}{kind}{vector.dtype.bitwidth}"


def _by_kind(vector: Vector, floating: Any, signed: Any, unsigned: Any) -> Any:
    if isinstance(vector.dtype, types.Float):
        return floating
    return signed if vector.dtype.signed else unsigned


@intrinsic
def address_of(typer: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, I64)

    return types.int64(array), emit


def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return fetch(builder, args[0], context.get_value_type(signature.return_type))


@intrinsic
def read(typer: Any, address: Any, dtype: Any) -> Any:
    """Loads one scalar, where `load` takes a whole vector."""
    return dtype.dtype(types.int64, dtype), _emit_load


@intrinsic
def load(typer: Any, address: Any, dtype: Any) -> Any:
    return Vector(dtype.dtype)(types.int64, dtype), _emit_load


@intrinsic
def load_first_bytes(typer: Any, address: Any, count: Any) -> Any:
    """Touches only `count` bytes, fewer than 32; the other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(I8, LANES)
        limit = broadcast(builder, builder.trunc(args[1], I8), LANES)
        mask = builder.icmp_signed("<", kind(list(range(LANES))), limit)
        pointer = pointer_to(builder, args[0], kind)
        return call(builder, "llvm.masked.load.v32i8.p0", kind, pointer, I32(1), mask, kind(None))

    return Vector(types.uint8)(types.int64, types.int64), emit


@intrinsic
def load_halves(typer: Any, address: Any) -> Any:
    """float16, widened to float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = context.get_value_type(signature.return_type)
        if FEATURES & {"f16c", "neon"}:
            halves = ir.VectorType(ir.HalfType(), LANES)
            return builder.fpext(fetch(builder, args[0], halves), floats)
        # Elsewhere LLVM would call a library that is not linked. Moves the bits, then the exponent.
        words = ir.VectorType(I32, LANES)
        bits = builder.sext(fetch(builder, args[0], ir.VectorType(I16, LANES)), words)
        bits = builder.and_(builder.shl(bits, words([13] * LANES)), words([-0x70002000] * LANES))
        return builder.fmul(builder.bitcast(bits, floats), floats([2.0**112] * LANES))

    return Vector(types.float32)(types.int64), emit


@intrinsic
def store(typer: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        put(builder, *args)

    return types.void(types.int64, vector), emit


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), emit


@intrinsic
def splat(typer: Any, value: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast(builder, context.cast(builder, args[0], value, dtype.dtype), LANES)

    return Vector(dtype.dtype)(value, dtype), emit


@intrinsic
def convert(typer: Any, vector: Any, dtype: Any) -> Any:
    """From integers: to floats, or to integers of any width, wrapping."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(dtype.dtype, types.Float):
            cast = _by_kind(vector, None, builder.sitofp, builder.uitofp)
        elif dtype.dtype.bitwidth > vector.dtype.bitwidth:
            cast = _by_kind(vector, None, builder.sext, builder.zext)
        else:
            cast = builder.trunc
        return cast(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.dtype)(vector, dtype), emit


def _lanewise(floating: str | None, signed: str, unsigned: str) -> Any:
    """An operation on two like vectors, named by its IR instruction or LLVM intrinsic."""

    def operation(typer: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            name = _by_kind(left, floating, signed, unsigned)
            if name.startswith("llvm."):
                return call(builder, f"{name}.{_suffix(left)}", args[0].type, *args)
            return getattr(builder, name)(*args)

        return (left(left, right), emit) if isinstance(left, Vector) and left == right else None

    return intrinsic(operation)


def _define(symbol: Callable[..., Any], operation: Any) -> None:
    @overload(symbol, jit_options={"forceinline": True, "_nrt": False})
    def implement(left, right):  # type: ignore[no-untyped-def]  # numba compares annotations
        return (lambda left, right: operation(left, right)) if isinstance(left, Vector) else None


maximum = _lanewise("llvm.maxnum", "llvm.smax", "llvm.umax")
minimum = _lanewise("llvm.minnum", "llvm.smin", "llvm.umin")
subtract_saturating = _lanewise(None, "llvm.ssub.sat", "llvm.usub.sat")
_define(operator.add, _lanewise("fadd", "add", "add"))
_define(operator.sub, _lanewise("fsub", "sub", "sub"))
_define(operator.mul, _lanewise("fmul", "mul", "mul"))
_define(operator.and_, _lanewise(None, "and_", "and_"))
_define(operator.or_, _lanewise(None, "or_", "or_"))


@intrinsic
def multiply_add(typer: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{_suffix(left)}", args[0].type, *args)

    return left(left, left, left), emit


@intrinsic
def shift_right(typer: Any, vector: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = broadcast(builder, builder.trunc(args[1], args[0].type.element), LANES)
        return _by_kind(vector, None, builder.ashr, builder.lshr)(args[0], count)

    return vector(vector, types.int64), emit


def _compare(builder: Any, vector: Vector, args: Any) -> Any:
    compare = _by_kind(vector, builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)
    return compare(">=", *args)


@intrinsic
def lanes_at_least(typer: Any, left: Any, right: Any) -> Any:
    """Bit i is set where left[i] >= right[i]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(_compare(builder, left, args), I32), I64)

    return types.int64(left, left), emit


@intrinsic
def where_at_least(typer: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_compare(builder, left, args[:2]), args[2], args[3])

    return chosen(left, left, chosen, chosen), emit


@intrinsic
def total(typer: Any, vector: Any) -> Any:
    """The sum of the lanes. Floats add in a fixed order, so every CPU gives the same bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        if isinstance(vector.dtype, types.Integer):
            widen = _by_kind(vector, None, builder.sext, builder.zext)
            wide = widen(value, ir.VectorType(I32, LANES))
            return builder.sext(call(builder, "llvm.vector.reduce.add.v32i32", I32, wide), I64)
        while (lanes := value.type.count) > 1:
            low = shuffle(builder, value, value, range(lanes // 2))
            value = builder.fadd(low, shuffle(builder, value, value, range(lanes // 2, lanes)))
        return builder.extract_element(value, I32(0))

    return _by_kind(vector, vector.dtype, types.int64, types.int64)(vector), emit


@intrinsic
def look_up(typer: Any, table: Any, index: Any) -> Any:
    """table[index[i]] for indices below 16. The table holds its 16 bytes twice over."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries, indices = args
        if "avx2" in FEATURES:
            return call(builder, "llvm.x86.avx2.pshuf.b", entries.type, entries, indices)
        if "neon" in FEATURES:
            low = shuffle(builder, entries, entries, range(16))
            halves = [shuffle(builder, indices, indices, range(at, at + 16)) for at in (0, 16)]
            name = "llvm.aarch64.neon.tbl1.v16i8"
            return concatenate(builder, [call(builder, name, low.type, low, h) for h in halves])
        found = entries
        for lane in map(I32, range(LANES)):
            entry = builder.extract_element(entries, builder.extract_element(indices, lane))
            found = builder.insert_element(found, entry, lane)
        return found

    return table(table, index), emit


@intrinsic
def lowest_bit(typer: Any, mask: Any) -> Any:
    """The position of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), emit
