"""Divides a large batch among the cores."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import ceil
from typing import TypeVar

from latefleet.cores import usable_cores
from latefleet.forks import ForkSafePool

Result = TypeVar("Result")
_PARTS_PER_CORE = 2  # so that a core whose queries were easy takes more
_LARGEST_PART = 16  # times the smallest, so that an interrupt is soon noticed


def in_parts(work: Callable[[slice], Result], count: int, least: int) -> list[Result]:
    """Calls `work` on consecutive parts of `range(count)`, each of about `least` items or more.

    The calling thread works too, and waits only for the parts that other threads have begun.
    """
    if count < 2 * least:
        return [work(slice(count))]
    cores, pool = _threads(os.getpriority(os.PRIO_PROCESS, 0))
    parts = max(_PARTS_PER_CORE * cores, count // (_LARGEST_PART * least))
    size = ceil(count / min(parts, count // least))
    waiting, done = deque(range(0, count, size)), {}

    def take_parts() -> None:
        try:
            while (start := _take(waiting)) is not None:
                done[start] = work(slice(start, start + size))
        finally:
            waiting.clear()  # after an error, the other threads stop too

    others = [pool.submit(take_parts) for _ in range(min(cores, len(waiting)) - 1)]
    take_parts()
    for other in others:
        if not other.cancel():
            other.result()
    return [done[start] for start in sorted(done)]


def _take(waiting: deque[int]) -> int | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


@cache
def _threads(niceness: int) -> tuple[int, ForkSafePool]:
    """A pool for the callers of each niceness. Its threads inherit that, as those start them."""
    cores = usable_cores()
    return cores, ForkSafePool(cores, "batch")
