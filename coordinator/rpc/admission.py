"""Lets a call in or turns it away, before its message is read."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from math import inf
from time import perf_counter, sleep
from typing import TypeVar

import grpc

from coordinator.event_loop import is_in_greenlet
from coordinator.rpc.access import Access
from coordinator.search.call import Call, FairSemaphore
from latefleet.api.errors import LatefleetError, Overloaded
from latefleet.api.filters import Filter

Result = TypeVar("Result")
_SEARCHES, _WRITES = (f"/latefleet.v1.{name}" for name in ("Retrieval", "Indexing"))
_BRIEF_WAIT_SECONDS = 0.01
_MOST_HEAVY = 8  # requests that run at once
_OTHERS_AT_ONCE, _OTHERS_QUEUED = 8, 248


class TooHeavyForLoop(BaseException):
    """The request must start again on a thread. It has not failed, so no handler may catch this."""


class RequestPool:
    """The slots, threads and bounded queue of a service's requests.

    A request starts in one of `concurrent` slots. If its work turns out heavy, it gives that slot
    up and waits for one of a few heavy slots.
    Health checks, `Status` and refusals run elsewhere, so they never wait for this pool.
    """

    def __init__(self, concurrent: int, queued: int) -> None:
        self._concurrent, self._limit = concurrent, concurrent + queued
        heavy = max(1, min(concurrent // 2, _MOST_HEAVY))
        self._plain_slots, self._heavy_slots = FairSemaphore(concurrent), FairSemaphore(heavy)
        self._heavy_concurrent, self._heavy_limit = heavy, heavy + queued // 4
        # Threads start on demand. A request that has a slot must never wait for one.
        self._threads = ThreadPoolExecutor(2 * self._limit, "request")
        self._held: set[Ticket] = set()
        self._heavy: set[Ticket] = set()  # those of them that are heavy, running or waiting
        self._counting = threading.Lock()

    @property
    def held(self) -> int:
        """Requests that run or wait."""
        return len(self._held)

    @property
    def fullness(self) -> float:
        """The share of its limit that it holds."""
        return self.held / self._limit

    def admit(self, scope: Filter | None) -> "Ticket":
        if (held := len(self._held)) >= self._limit:
            raise Overloaded(
                f"the server is working on {self._limit:,} requests, the most that it takes; "
                "retry after a pause, or add replicas or coordinators"
            )
        self._held.add(ticket := Ticket(self, held - len(self._heavy) >= self._concurrent, scope))
        return ticket


class Ticket:
    """A request's place in a pool. Its holder must `submit` work once, or use it in a `with`."""

    __slots__ = ("_pool", "_queued", "_slots", "call")

    def __init__(self, pool: RequestPool, queued: bool, scope: Filter | None) -> None:
        self._pool, self._queued = pool, queued
        self._slots: FairSemaphore | None = None
        self.call = Call(perf_counter(), inf, _admit_heavy, scope)

    def __enter__(self) -> "Ticket":
        """Waits for a slot."""
        _current.set(self)
        try:
            self._take(self._pool._plain_slots)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if self._slots:
            self._slots.leave()
        self._pool._heavy.discard(self)
        self._pool._held.discard(self)

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Waits for a slot, and runs the whole request, on a thread."""

        def run() -> Result:
            with self:
                return work()

        return self._pool._threads.submit(run)

    def on_thread(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs a part of a request that has its slot."""

        def run() -> Result:
            _current.set(self)
            return work()

        return self._pool._threads.submit(run)

    def check_time_left(self) -> None:
        """Without this, a full queue would serve only requests that are about to expire."""
        if self._queued:
            assert self.call.arrived is not None
            now = perf_counter()
            if (waited := now - self.call.arrived) > max(
                _BRIEF_WAIT_SECONDS, self.call.deadline - now
            ):
                raise Overloaded(
                    f"the request spent {waited:.2f} s, over half its deadline, in the queue; "
                    "retry after a pause, or add replicas or coordinators"
                )

    def become_heavy(self) -> None:
        pool = self._pool
        with pool._counting:
            if len(pool._heavy) >= pool._heavy_limit:
                raise Overloaded(
                    f"the server is working on {pool._heavy_limit:,} heavy requests, such as "
                    "exhaustive searches and long batches, the most that it takes; retry after "
                    "a pause"
                )
            self._queued = len(pool._heavy) >= pool._heavy_concurrent
            pool._heavy.add(self)
        pool._plain_slots.leave()
        self._slots = None
        self._take(pool._heavy_slots)
        self.check_time_left()

    def _take(self, slots: FairSemaphore) -> None:
        slots.take(self.call)
        self._slots = slots


_current = ContextVar[Ticket]("ticket")  # each thread and each greenlet has its own


def _admit_heavy(call: Call) -> None:
    _current.get().become_heavy()
    if is_in_greenlet():
        raise TooHeavyForLoop


def ticket_of(context: grpc.ServicerContext) -> Ticket:
    """Of the request that is being answered. Its call gets the request's deadline and its end."""
    ticket = _current.get()
    ticket.call.deadline = perf_counter() + context.time_remaining()
    context.add_callback(ticket.call.cancel)
    return ticket


def call_of(context: grpc.ServicerContext) -> Call:
    return ticket_of(context).call


class Gate:
    """Each port has one thread that accepts calls, so a limit is passed by one call at most.

    A refusal holds the GIL too, so in a flood the refusals would crowd out the searches. The gate
    then accepts searches only as fast as they are answered. The rest fill gRPC's backlog, and gRPC
    turns them away without running any Python.
    """

    _FLOOD_REFUSALS, _FLOOD_SECONDS = 25, 0.5  # so many in this time begin a flood
    _CALM_SECONDS = 60.0  # with a short queue, which end it
    _LONGEST_PAUSE = 0.02  # it delays health checks, heartbeats and shards' replies too

    def __init__(
        self,
        access: Access,
        threads: RequestPool,
        write_threads: RequestPool,
        on_refusal: Callable[[str, LatefleetError], None],
    ) -> None:
        access.follow()
        self._access, self._on_refusal = access, on_refusal
        self._bounded = {_SEARCHES: threads, _WRITES: write_threads}
        self._others = RequestPool(_OTHERS_AT_ONCE, _OTHERS_QUEUED)
        self._refused_at = deque([-inf] * self._FLOOD_REFUSALS, self._FLOOD_REFUSALS)
        self._flooded_until = -inf

    @property
    def is_flooded(self) -> bool:
        return perf_counter() < self._flooded_until

    def check(self, method: str, metadata: Mapping[str, str]) -> Filter | None:
        """The scope of the caller's token. Raises if it may not make the call."""
        try:
            return self._access.check(method, metadata)
        except LatefleetError as error:
            self._on_refusal(method.rpartition("/")[2], error)
            raise

    def admit(self, method: str, metadata: Mapping[str, str]) -> Ticket:
        """Raises to refuse the call."""
        scope = self.check(method, metadata)
        service, _, name = method.rpartition("/")
        try:
            return self._bounded.get(service, self._others).admit(scope)
        except Overloaded as error:
            self._on_refusal(name, error)
            raise

    def admit_slowly(self, method: str, metadata: Mapping[str, str]) -> Ticket:
        """Like `admit`, but in a flood it holds up the event loop, which accepts gRPC's calls."""
        try:
            ticket = self.admit(method, metadata)
        except Overloaded:
            if method.startswith(_SEARCHES):
                self._note_refusal()
            raise
        if self.is_flooded and method.startswith(_SEARCHES):
            self._pause()
        return ticket

    def _note_refusal(self) -> None:
        """An occasional one ends a flood: the searches are so slow that pauses do not help."""
        now = perf_counter()
        is_flood = now - self._refused_at[0] < self._FLOOD_SECONDS
        self._flooded_until = now + self._CALM_SECONDS if is_flood else -inf
        self._refused_at.append(now)

    def _pause(self) -> None:
        """Longer as the queue fills, so that the queue settles at a length below its limit."""
        excess = 2 * self._bounded[_SEARCHES].fullness - 1
        if excess > 0:
            self._flooded_until = perf_counter() + self._CALM_SECONDS
            sleep(excess * self._LONGEST_PAUSE)
