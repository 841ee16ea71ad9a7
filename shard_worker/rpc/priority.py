"""Runs work on a thread that yields the processor to plain searches."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from shard_worker import cancellation

Result = TypeVar("Result")
_THREADS = 4096  # threads start on demand, and coordinators limit their concurrent requests


def _lower_priority(niceness: int) -> None:
    if sys.platform == "linux":  # elsewhere a priority belongs to the whole process
        os.nice(niceness)


@cache
def _threads(niceness: int) -> ThreadPoolExecutor:
    """A pool for each niceness, since an unprivileged thread cannot raise its priority again."""
    return ThreadPoolExecutor(_THREADS, "background", _lower_priority, (niceness,))


def in_background(work: Callable[[], Result], niceness: int) -> Result:
    """Runs `work` at a lower priority and waits. It shares the caller's cancellation flag."""
    flag = cancellation.flag()

    def run() -> Result:
        cancellation.share(flag)
        return work()

    return _threads(niceness).submit(run).result()
