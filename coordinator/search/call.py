"""What a coordinator knows of one request while it works on it."""

import threading
from collections import deque
from collections.abc import Callable
from math import inf
from queue import SimpleQueue
from typing import Any

from latefleet.api.errors import DeadlineExceeded


class Call:
    __slots__ = (
        "allow_fewer",
        "allow_partial",
        "arrived",
        "cancelled",
        "deadline",
        "failovers",
        "followed",
        "heard",
        "hedges",
        "inbox",
        "missing",
        "niceness",
        "on_heavy",
        "room",
    )

    def __init__(self, arrived: float | None = None, deadline: float = inf) -> None:
        """Both times are by `perf_counter`."""
        self.arrived, self.deadline = arrived, deadline
        self.allow_partial = self.cancelled = False
        self.niceness = 0  # by how much its shards lower their priority
        self.on_heavy: Callable[[Call], None] | None = None
        self.room: float = inf  # the bytes that a batch's answer may still take
        self.allow_fewer = False  # a batch with no more room ends early, and is not refused
        self.followed: str | None = None  # an id whose shard says how far it got
        self.missing: dict[int, str] = {}  # the shards given up on, and why
        self.heard: set[int] = set()  # the shards that have answered
        self.hedges = self.failovers = 0
        self.inbox: SimpleQueue[Any] = SimpleQueue()  # what its thread waits on

    def step_aside(self) -> None:
        """Its work is heavy, so on a server it waits for one of the places kept for that."""
        if self.on_heavy and not self.niceness:
            self.on_heavy(self)

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise DeadlineExceeded("the caller cancelled the request, or its deadline passed")

    def cancel(self) -> None:
        """From any thread: the caller has left, or its deadline has passed."""
        self.cancelled = True
        self.inbox.put((None, None))


class FairSemaphore:
    """Unlike a semaphore, it lets nobody jump the queue, and a cancelled call stops waiting."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: deque[Call] = deque()
        self._lock = threading.Lock()

    def take(self, call: Call) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(call)
        while True:
            with self._lock:
                if call not in self._waiting:
                    return
                if call.cancelled:
                    self._waiting.remove(call)
                    call.check_cancelled()
            call.inbox.get()

    def leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().inbox.put((None, None))
            else:
                self._free += 1
