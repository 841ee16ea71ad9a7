"""Runs work on a thread that yields the processor to plain searches."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from shard_worker import cancellation

Result = TypeVar("Result")
_THREADS = 4096  # they start on demand, and coordinators bound how much they ask at once


def _lower_priority(niceness: int) -> None:
    if sys.platform == "linux":  # elsewhere a priority belongs to the whole process
        os.nice(niceness)


@cache
def _threads(niceness: int) -> ThreadPoolExecutor:
    """Threads of their own, since only a privileged one can take its priority back."""
    return ThreadPoolExecutor(_THREADS, "background", _lower_priority, (niceness,))


def in_background(work: Callable[[], Result], niceness: int) -> Result:
    """Waits for it. Cancelling the caller's searches cancels it too."""
    flag = cancellation.flag()

    def run() -> Result:
        cancellation.share(flag)
        return work()

    return _threads(niceness).submit(run).result()
