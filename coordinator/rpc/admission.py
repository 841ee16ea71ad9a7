"""Lets a call in or turns it away, before its message is read."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf
from time import perf_counter, sleep
from typing import Any

import grpc

from coordinator.rpc.access import Access
from coordinator.search.call import Call, FairSemaphore
from latefleet.api.errors import LatefleetError, Overloaded
from latefleet.wire.transport import refusal

_SEARCHES, _WRITES, _ADMIN = (f"/latefleet.v1.{n}" for n in ("Retrieval", "Indexing", "Admin"))
_BRIEF_WAIT_SECONDS = 0.01
_MOST_HEAVY = 8  # requests that run at once


class RequestPool(ThreadPoolExecutor):
    """The threads and the bounded queue of a service's requests.

    A request starts in one of `concurrent` slots. If its work turns out heavy, it gives that slot
    up and waits for one of a few heavy slots, on a thread that no plain request needs.
    Health checks, `Status` and refusals run elsewhere, so they never wait for this pool.
    """

    def __init__(self, concurrent: int, queued: int) -> None:
        self._concurrent, self._limit = concurrent, concurrent + queued
        heavy = max(1, min(concurrent // 2, _MOST_HEAVY))
        self._plain_slots, self._heavy_slots = FairSemaphore(concurrent), FairSemaphore(heavy)
        self._heavy_concurrent, self._heavy_limit = heavy, heavy + queued // 4
        super().__init__(concurrent + self._heavy_limit, "search")
        self._held: set[Call] = set()
        self._heavy: set[Call] = set()  # those of them that are heavy, running or waiting
        self._counting = threading.Lock()
        self._current = threading.local()

    @property
    def held(self) -> int:
        """Requests that run or wait."""
        return len(self._held)

    @property
    def fullness(self) -> float:
        """The share of its limit that it holds."""
        return self.held / self._limit

    def check_room(self) -> None:
        if self.held >= self._limit:
            raise Overloaded(
                f"the server is working on {self._limit:,} requests, the most that it takes; "
                "retry after a pause, or add replicas or coordinators"
            )

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        ticket = Call(perf_counter())  # stands for the request until its deadline is known
        queued = self.held - len(self._heavy) >= self._concurrent

        def run() -> Any:
            current = self._current
            self._plain_slots.take(ticket)
            current.ticket, current.queued, current.slots = ticket, queued, self._plain_slots
            try:
                return function(*args, **kwargs)
            finally:
                if current.slots:
                    current.slots.leave()
                self._heavy.discard(ticket)
                self._held.discard(ticket)

        self._held.add(ticket)
        return super().submit(run)

    def begin(self, context: grpc.ServicerContext) -> Call:
        """The call that this thread is to answer."""
        return call_of(context, self._current.ticket.arrived, self._admit_heavy)

    def check_time_left(self, call: Call) -> None:
        """Without this, a full queue would serve only requests that are about to expire."""
        now = perf_counter()
        waited = now - self._current.ticket.arrived
        if self._current.queued and waited > max(_BRIEF_WAIT_SECONDS, call.deadline - now):
            raise Overloaded(
                f"the request spent {waited:.2f} s, over half its deadline, in the queue; retry "
                "after a pause, or add replicas or coordinators"
            )

    def _admit_heavy(self, call: Call) -> None:
        with self._counting:
            if len(self._heavy) >= self._heavy_limit:
                raise Overloaded(
                    f"the server is working on {self._heavy_limit:,} heavy requests, such as "
                    "exhaustive searches and long batches, the most that it takes; retry after "
                    "a pause"
                )
            self._current.queued = len(self._heavy) >= self._heavy_concurrent
            self._heavy.add(self._current.ticket)
        self._plain_slots.leave()
        self._current.slots = None
        self._heavy_slots.take(call)
        self._current.slots = self._heavy_slots
        self.check_time_left(call)


def call_of(
    context: grpc.ServicerContext,
    arrived: float | None = None,
    admit_heavy: Callable[[Call], None] | None = None,
) -> Call:
    """A call with the request's deadline, which is cancelled when the request ends."""
    call = Call(arrived, perf_counter() + context.time_remaining(), admit_heavy)
    if not context.add_callback(call.cancel):
        call.cancel()
    return call


class Gate(grpc.ServerInterceptor):
    """Each port has one thread that accepts calls, so a limit is passed by one call at most.

    A refusal holds the GIL too, so in a flood the refusals would crowd out the searches. The gate
    then accepts searches only as fast as they are answered. The rest fill gRPC's backlog, and gRPC
    turns them away without running any Python.
    """

    _FLOOD_REFUSALS, _FLOOD_SECONDS = 200, 0.25  # so many in this time begin a flood
    _CALM_SECONDS = 60.0  # with a short queue, which end it
    _LONGEST_PAUSE = 0.02  # it delays health checks too

    def __init__(
        self,
        access: Access,
        threads: RequestPool,
        write_threads: RequestPool,
        on_refusal: Callable[[str, LatefleetError], None],
    ) -> None:
        self._access, self._on_refusal = access, on_refusal
        self._bounded = {_SEARCHES: threads, _WRITES: write_threads}
        # Callers with no token can hold up the threads that answer health checks.
        self._admin_threads = ThreadPoolExecutor(8, "admin")
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}
        self._refused_at = deque([-inf] * self._FLOOD_REFUSALS, self._FLOOD_REFUSALS)
        self._flooded_until = -inf

    @property
    def is_flooded(self) -> bool:
        return perf_counter() < self._flooded_until

    def intercept_service(
        self, continuation: Callable, handler_call_details: grpc.HandlerCallDetails
    ) -> grpc.RpcMethodHandler | None:
        if (handler := continuation(handler_call_details)) is None:
            return None
        method = handler_call_details.method
        try:
            threads = self.admit(method, dict(handler_call_details.invocation_metadata))
        except LatefleetError as error:
            if isinstance(error, Overloaded) and method.startswith(_SEARCHES):
                self._note_refusal()
            return refusal(error)
        if self.is_flooded and method.startswith(_SEARCHES):
            self._pause()
        if method not in self._handlers and method.startswith((_SEARCHES, _WRITES, _ADMIN)):
            self._handlers[method] = _on_threads(handler, threads)
        return self._handlers.get(method, handler)

    def admit(self, method: str, metadata: Mapping[str, str]) -> ThreadPoolExecutor:
        """The threads that a call is to run on. Raises to refuse it."""
        service, _, name = method.rpartition("/")
        bounded = self._bounded.get(service)
        try:
            self._access.check(method, metadata)
            if bounded is not None:
                bounded.check_room()
        except LatefleetError as error:
            self._on_refusal(name, error)
            raise
        return bounded or self._admin_threads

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


def _on_threads(
    handler: grpc.RpcMethodHandler, threads: ThreadPoolExecutor
) -> grpc.RpcMethodHandler:
    def answer(request: Any, context: grpc.ServicerContext) -> Any:
        return handler.unary_unary(request, context)

    answer.experimental_thread_pool = threads  # type: ignore[attr-defined]
    return grpc.unary_unary_rpc_method_handler(
        answer, handler.request_deserializer, handler.response_serializer
    )
