"""Runs a search on a thread that yields the processor to all others."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shard_worker import cancellation

Result = TypeVar("Result")


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere a priority belongs to the whole process
        os.nice(19)


# A thread of its own, since only a privileged one can take its priority back.
_THREAD = ThreadPoolExecutor(1, "background", _lower_priority)


def in_background(search: Callable[[], Result]) -> Result:
    """Waits for it. Cancelling the caller's searches cancels it too."""
    flag = cancellation.flag()

    def run() -> Result:
        cancellation.share(flag)
        return search()

    return _THREAD.submit(run).result()
