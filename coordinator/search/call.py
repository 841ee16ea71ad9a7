"""What a coordinator knows of one request while it works on it."""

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
