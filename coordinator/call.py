"""What a coordinator knows of one request while it works on it."""

from math import inf
from queue import SimpleQueue
from typing import Any


class Call:
    __slots__ = (
        "allow_partial",
        "arrived",
        "background",
        "cancelled",
        "deadline",
        "failovers",
        "followed",
        "heard",
        "hedges",
        "inbox",
        "missing",
    )

    def __init__(self, arrived: float | None = None, deadline: float = inf) -> None:
        """Both times are by `perf_counter`."""
        self.arrived, self.deadline = arrived, deadline
        self.allow_partial = self.cancelled = False
        self.background = False  # its shards search at the lowest priority
        self.followed: str | None = None  # an id whose shard says how far it got
        self.missing: dict[int, str] = {}  # the shards given up on, and why
        self.heard: set[int] = set()  # the shards that have answered
        self.hedges = self.failovers = 0
        self.inbox: SimpleQueue[Any] = SimpleQueue()  # what its thread waits on

    def cancel(self) -> None:
        """From any thread: the caller has left, or its deadline has passed."""
        self.cancelled = True
        self.inbox.put((None, None))
