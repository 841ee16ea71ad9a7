"""One request's deadline, cancellation and priority, which all work for it respects."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from queue import SimpleQueue
from typing import Any, Final

from latefleet.api.errors import DeadlineExceeded
from latefleet.api.filters import Filter

_HEAVY_NICENESS = 10  # gives about a tenth of a busy core, so that heavy work still ends


class Call:
    __slots__ = (
        "_admit_heavy",
        "_cancelled",
        "_niceness",
        "_on_cancel",
        "arrived",
        "deadline",
        "inbox",
        "scope",
    )

    def __init__(
        self,
        arrived: float | None = None,
        deadline: float = inf,
        admit_heavy: "Callable[[Call], None] | None" = None,
        scope: Filter | None = None,
    ) -> None:
        """Both times are by `perf_counter`. A server's `admit_heavy` waits for a free slot."""
        self.arrived: Final = arrived
        self.deadline: Final = deadline
        self.scope: Final = scope  # the documents that the caller's token is limited to
        # The call's thread sleeps on this queue. Shards' replies and `cancel` wake it.
        self.inbox: Final[SimpleQueue[Any]] = SimpleQueue()
        self._admit_heavy, self._cancelled, self._niceness = admit_heavy, False, 0
        self._on_cancel: Callable[[Call], None] | None = None

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    @property
    def niceness(self) -> int:
        """By how much shards lower the priority of their work for it."""
        return self._niceness

    def lower_priority(self, niceness: int) -> None:
        self._niceness = max(self._niceness, niceness)

    def mark_heavy(self) -> None:
        """On a server, waits for one of the slots for heavy requests, and lowers its priority."""
        if self._admit_heavy and not self._niceness:
            self.lower_priority(_HEAVY_NICENESS)
            self._admit_heavy(self)

    def check_cancelled(self) -> None:
        if self._cancelled:
            raise DeadlineExceeded("the caller cancelled the request, or its deadline passed")

    def cancel(self) -> None:
        """Any thread calls this when the caller has left, or its deadline has passed."""
        self._cancelled = True
        self.wake()
        if self._on_cancel:
            self._on_cancel(self)

    def cancel_after(self, calls: "Sequence[Call]") -> None:
        """Has this call cancelled once all of those are."""
        left = set(calls)

        def note(call: Call) -> None:
            left.discard(call)
            if not left:
                self.cancel()

        for call in calls:
            call._on_cancel = note
            if call.cancelled:
                note(call)

    def wake(self) -> None:
        self.inbox.put((None, None))


class FairSemaphore:
    """Gives its slots out in the order of asking. A call that is cancelled stops waiting."""

    def __init__(self, slots: int) -> None:
        self._free = slots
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
                self._waiting.popleft().wake()
            else:
                self._free += 1
