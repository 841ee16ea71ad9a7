# mypy: disable-error-code="call-arg, var-annotated"
"""Runs a list of steps over tiles of tokens, on any number of threads.

A step is cut into tasks, which threads draw from a counter once the step before it is done. The
system may take a thread's core away for milliseconds, the time of hundreds of tasks. So a thread
*claims* its task only just before it writes to the activations, which for a linear layer is when
the work is nearly done. The others do again any task that stays unclaimed, and the late thread's
claim then fails. A pass therefore runs on whichever threads have a core at the moment.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from latefleet.encoder.cpu.attention import attend, scratch_rows
from latefleet.encoder.cpu.functions import divide, element, floats, row_at, square_root
from latefleet.encoder.cpu.linear import TASK_CHANNELS, finish, multiply, quantise
from latefleet.encoder.cpu.products import ROW
from latefleet.simd.dots import aligned
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import I32, I64, LANES, address_of, call, multiply_add, store

NORMALISE, QUANTISE, PROJECT, ATTEND = range(4)
STEP = np.dtype(
    [
        ("kind", np.int64),
        ("source", np.int64),  # this and the next two are byte offsets in a tile
        ("target", np.int64),
        ("extra", np.int64),  # where normalised values go, or where rotary angles are
        ("features", np.int64),  # of the source
        ("outputs", np.int64),
        ("stride", np.int64),  # outputs in one task
        ("weights", np.int64),  # this and the next two are addresses
        ("scales", np.int64),
        ("bias", np.int64),
        ("finish", np.int64),
        ("head", np.int64),  # features in one head
        ("reach", np.int64),  # how far a token attends, each way
        ("epsilon", np.float64),
    ]
)
_DONE, _STOP = 0, 16  # places in a pass's progress, on cache lines of their own
_PATIENCE = 1_500_000  # spins, under 1 ms: longer than most tasks, and shorter than a time slice
_NAP_MICROSECONDS = 50


class Pass:
    """One forward pass, which any number of threads may run, and which can stop and go on."""

    def __init__(self, steps: np.ndarray, spans: np.ndarray, activations: np.ndarray) -> None:
        """`activations` is float32 [tiles, rows, 32], and holds the inputs."""
        tiles = -(-len(spans) // LANES)
        ends = np.cumsum(tiles * -(-steps["outputs"] // steps["stride"]))
        self.tasks = int(ends[-1])
        self._progress = np.zeros(2 * _STOP, np.int64)
        draws, claims = np.zeros(len(steps), np.int64), np.zeros(self.tasks, np.int64)
        self._shared = steps, ends, spans, activations, self._progress, draws, claims
        self._scratch_rows = max(TASK_CHANNELS, scratch_rows(len(spans)))

    @property
    def done(self) -> int:
        return int(self._progress[_DONE])

    def stop_at(self, tasks: int) -> None:
        self._progress[_STOP] = min(tasks, self.tasks)

    def run(self) -> None:
        """Returns when the tasks up to `stop_at` are done, by this thread or others."""
        _run(*self._shared, aligned((self._scratch_rows, LANES), np.float32))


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
def _nap(typer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "usleep", I32, I32(_NAP_MICROSECONDS))

    return types.int32(), emit


@inner
def _reaches_soon(counter: int, value: int) -> bool:
    spins = 0
    while spins < _PATIENCE and _observe(counter) < value:
        spins += 1
    return spins < _PATIENCE


@inner
def _normalise(step: Any, source: int, target: int) -> None:
    rows = range(source, source + step.features * ROW, ROW)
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
        centred = row_at(source + feature * ROW) - mean
        scale, bias = element(step.scales, feature), element(step.bias, feature)
        store(target + feature * ROW, multiply_add(centred * factor, scale, bias))


@inner
def _run_task(
    step: Any,
    task: int,
    drawn: int,
    claim: int,
    spans: np.ndarray,
    activations: np.ndarray,
    scratch: int,
) -> bool:
    """False if another thread claimed it first."""
    # Consecutive tasks share weights, which then stay in the core's cache.
    tiles = (len(spans) + LANES - 1) // LANES
    part, number = divmod(task, tiles)
    base, tile_bytes = address_of(activations), activations.strides[0]
    tile, first = base + number * tile_bytes, part * step.stride
    if step.kind == PROJECT:
        multiply(step, tile, first, min(len(spans) - number * LANES, LANES), scratch)
    if _increment(claim):
        return False
    if step.kind == PROJECT:
        finish(step, tile, first, scratch, _observe(drawn) // tiles * step.stride)
    elif step.kind == ATTEND:
        attend(step, base, tile_bytes, number, first, spans, scratch)
    else:
        source = tile + step.source
        if step.kind == NORMALISE:
            _normalise(step, source, tile + step.extra)
            source = tile + step.extra
        quantise(source, step.features, tile + step.target)
    return True


@kernel
def _run(
    steps: np.ndarray,
    ends: np.ndarray,  # for each step, the number of tasks up to its end
    spans: np.ndarray,
    activations: np.ndarray,
    progress: np.ndarray,
    draws: np.ndarray,  # a counter for each step
    claims: np.ndarray,  # and for each task
    scratch: np.ndarray,
) -> None:
    done, stop = address_of(progress) + 8 * _DONE, address_of(progress) + 8 * _STOP
    number = first = 0
    while True:
        finished = _observe(done)
        if finished >= _observe(stop):
            return
        while finished >= ends[number]:
            number, first = number + 1, ends[number]
        drawn = address_of(draws) + 8 * number
        task, end = first + _increment(drawn), ends[number]
        if task >= end:
            if _reaches_soon(done, end):
                continue
            task = first
            while task < end and _observe(address_of(claims) + 8 * task):
                task += 1
            if task == end:  # a thread lost its core after claiming, and can have this one
                _nap()
                continue
        claim = address_of(claims) + 8 * task
        step = steps[number]
        if _run_task(step, task - first, drawn, claim, spans, activations, address_of(scratch)):
            _increment(done)
