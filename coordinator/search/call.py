"""One request's deadline, cancellation and priority, which all work for it respects."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from queue import Empty, SimpleQueue
from typing import Final

from coordinator.event_loop import is_in_greenlet, shared_loop, wait
from latefleet.api.errors import DeadlineExceeded
from latefleet.api.filters import Filter

_HEAVY_NICENESS = 10  # gives about a tenth of a busy core, so that heavy work still ends


class Call:
    __slots__ = (
        "_admit_heavy",
        "_cancelled",
        "_niceness",
        "_on_cancel",
        "_sleeping",
        "_wakes",
        "arrived",
        "deadline",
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
        self.deadline = deadline
        self.scope: Final = scope  # the documents that the caller's token is limited to
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._sleeping: asyncio.Future[bool] | None = None  # while it sleeps in a greenlet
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
        left = set(map(id, calls))  # the calls themselves would make a cycle of references

        def note(call: Call) -> None:
            left.discard(id(call))
            if not left:
                self.cancel()

        for call in calls:
            call._on_cancel = note
            if call.cancelled:
                note(call)

    def sleep(self, seconds: float | None = None) -> bool:
        """Returns False if the time passed before it was woken. It may be woken for no reason."""
        if is_in_greenlet():
            return self._sleep_on_loop(seconds)
        try:
            self._wakes.get(timeout=seconds)
        except Empty:
            return False
        return True

    def wake(self) -> None:
        """Ends its present sleep, or else its next. Any thread may call this."""
        self._wakes.put(None)
        if self._sleeping:
            shared_loop().post(self._end_sleep)

    def _sleep_on_loop(self, seconds: float | None) -> bool:
        loop = asyncio.get_running_loop()
        self._sleeping, is_late = loop.create_future(), None
        if self._wakes.empty():
            timer = seconds and loop.call_later(seconds, self._end_sleep, True)
            is_late = wait(self._sleeping)
            if timer:
                timer.cancel()
        self._sleeping = None
        while not self._wakes.empty():
            is_late = self._wakes.get()
        return not is_late

    def _end_sleep(self, is_late: bool = False) -> None:
        if self._sleeping and not self._sleeping.done():
            self._sleeping.set_result(is_late)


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
            call.sleep()

    def leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().wake()
            else:
                self._free += 1
