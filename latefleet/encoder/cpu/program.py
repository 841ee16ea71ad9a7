# mypy: disable-error-code="call-arg, var-annotated"
"""Runs a list of steps over tiles of tokens, on any number of threads.

A step is cut into tasks, and threads draw task numbers from one counter. A task starts when all
those of earlier steps are done. So there is no barrier: a thread that has drawn no task, because it
arrives late or never, holds up no other.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from latefleet.encoder.cpu.attention import attend
from latefleet.encoder.cpu.functions import divide, element, floats, row_at, square_root
from latefleet.encoder.cpu.linear import project, quantise
from latefleet.encoder.cpu.products import ROW
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import I32, I64, LANES, address_of, call, multiply_add, store

NORMALISE, QUANTISE, PROJECT, ATTEND = range(4)
STEP = np.dtype(
    [
        ("kind", np.int64),
        ("source", np.int64),  # the address of [tiles, source_rows, 32]
        ("source_rows", np.int64),
        ("target", np.int64),
        ("target_rows", np.int64),
        ("features", np.int64),  # of the source
        ("outputs", np.int64),
        ("stride", np.int64),  # outputs in one task
        ("weights", np.int64),  # this and the next two are addresses
        ("scales", np.int64),
        ("bias", np.int64),
        ("finish", np.int64),
        ("epsilon", np.float64),
    ]
)
_DRAWN, _DONE = 0, 128  # byte offsets of the two counters, on cache lines of their own
_SPINS_BEFORE_YIELDING = 20_000


def new_counters() -> np.ndarray:
    return np.zeros(2 * _DONE // 8, np.int64)


@intrinsic
def _increment(typer: Any, address: Any) -> Any:
    """Atomically; gives the value before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], I64.as_pointer())
        return builder.atomic_rmw("add", pointer, I64(1), "acq_rel")

    return types.int64(types.int64), emit


@intrinsic
def _observe(typer: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _yield_core(typer: Any) -> Any:
    return types.int32(), lambda context, builder, *_: call(builder, "sched_yield", I32)


@inner
def _wait_until(counter: int, value: int) -> None:
    spins = 0
    while _observe(counter) < value:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:  # the awaited thread may be waiting for this core
            _yield_core()


@inner
def _normalise(step: Any, tile: int) -> None:
    """Layer normalisation, in place."""
    rows = range(tile, tile + step.features * ROW, ROW)
    share = floats(1 / step.features)
    total = squares = floats(0.0)
    for at in rows:
        total = total + row_at(at)
    mean = total * share
    for at in rows:
        centred = row_at(at) - mean
        squares = multiply_add(centred, centred, squares)
    factor = divide(floats(1.0), square_root(squares * share + floats(step.epsilon)))
    for feature in range(step.features):
        at = tile + feature * ROW
        scale, bias = element(step.scales, feature), element(step.bias, feature)
        store(at, multiply_add((row_at(at) - mean) * factor, scale, bias))


@inner
def _run_task(step: Any, tile: int, first: int, spans: np.ndarray, scratch: int) -> None:
    source = step.source + tile * step.source_rows * ROW
    target = step.target + tile * step.target_rows * ROW
    if step.kind == PROJECT:
        project(step, source, target, first, min(len(spans) - tile * LANES, LANES), scratch)
    elif step.kind == ATTEND:
        attend(step, tile, first, spans, scratch)
    else:
        if step.kind == NORMALISE:
            _normalise(step, source)
        quantise(source, step.features, target)


@kernel
def run(steps: np.ndarray, spans: np.ndarray, counters: np.ndarray, scratch: int) -> None:
    """Every thread of a pass calls this with the same counters. It returns when all is done."""
    drawn, done = address_of(counters) + _DRAWN, address_of(counters) + _DONE
    tiles = (len(spans) + LANES - 1) // LANES
    task, first_task = _increment(drawn), 0
    for number in range(len(steps)):
        step = steps[number]
        tasks = tiles * ((step.outputs + step.stride - 1) // step.stride)
        while task < first_task + tasks:
            _wait_until(done, first_task)
            # Consecutive tasks share weights, which then stay in the core's cache.
            part, tile = divmod(task - first_task, tiles)
            _run_task(step, tile, part * step.stride, spans, scratch)
            _increment(done)
            task = _increment(drawn)
        first_task += tasks
    _wait_until(done, first_task)
