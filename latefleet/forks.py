"""A pool of threads that still works after the process forks."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

Result = TypeVar("Result")


class ForkSafePool:
    """A child has none of its parent's threads, so a plain pool would never run its tasks."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool_of = lru_cache(1)(lambda pid: ThreadPoolExecutor(threads, name))
        self._pool_of(os.getpid())  # now, so that two threads cannot each make one

    def submit(self, task: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool_of(os.getpid()).submit(task, *arguments)
