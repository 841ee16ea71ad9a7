"""How many threads an encoder uses from moment to moment."""

import os
from collections.abc import Callable
from math import inf
from time import monotonic

_MAX_DEFAULT_THREADS = 8  # a single query's smallest steps have only this many tasks
_RECOUNT_SECONDS = 0.2  # the system counts busy time in steps of 10 ms


class ThreadCount:
    """`fixed` if that is given, or else what `count_cores` said a moment ago, within limits."""

    def __init__(self, fixed: int | None, count_cores: Callable[[], int]) -> None:
        outermost, _, _ = os.environ.get("OMP_NUM_THREADS", "").partition(",")  # it may be a list
        allowed = int(outermost or _MAX_DEFAULT_THREADS)
        self.most = fixed or max(1, min(allowed, _MAX_DEFAULT_THREADS))
        self._count_cores, self._threads = count_cores, self.most
        self._due = inf if fixed else -inf

    def now(self) -> int:
        if (now := monotonic()) >= self._due:
            self._threads, self._due = min(self.most, self._count_cores()), now + _RECOUNT_SECONDS
        return self._threads
