"""The one event loop on which a process answers gRPC calls and talks to its shards.

Switching between threads costs more than all of a coordinator's work on a small search. So such a
search runs on the loop, in a greenlet. Its code is the same as on a thread: where a thread would
sleep, the greenlet lets the loop go on.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

Result = TypeVar("Result")


class EventLoop:
    """Any thread may call its methods."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._posted: deque[Callable[[], object]] = deque()
        self._is_woken = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="grpc", daemon=True)
        self._thread.start()

    def post(self, work: Callable[[], object]) -> None:
        """Runs `work` on the loop. A whole fan-out from another thread wakes the loop once."""
        if threading.get_ident() == self._thread.ident and not self._posted:
            work()
            return
        self._posted.append(work)
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._run_posted)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run_posted(self) -> None:
        self._is_woken = False
        while self._posted:
            self._posted.popleft()()


shared_loop = cache(EventLoop)


class _Worker(greenlet):
    """Runs one piece of work after another, since a new greenlet must allocate a stack."""

    idle: "list[_Worker]" = []  # noqa: RUF012
    outcome: Any  # the last result and error, until they are taken

    def run(self, work: Callable[[], object]) -> None:
        while True:
            try:
                self.outcome = work(), None
            except (Exception, asyncio.CancelledError) as error:
                self.outcome = None, error
            del work
            work = self.parent.switch(None)


async def in_greenlet(work: Callable[[], Result], on_cancel: Callable[[], None]) -> Result:
    """Runs `work`, which may `wait`, on the shared loop.

    If the task is cancelled, `on_cancel` is called and the `wait` that is under way returns None.
    The work still runs to its end, because other callers may depend on it.
    """
    worker = _Worker.idle.pop() if _Worker.idle else _Worker()
    awaited = worker.switch(work)
    while awaited is not None:
        try:
            resume, value = worker.switch, await awaited
        except asyncio.CancelledError:
            resume, value = worker.switch, None
            on_cancel()
        except Exception as error:
            resume, value = worker.throw, error
        awaited = resume(value)
    (result, failure), worker.outcome = worker.outcome, None
    _Worker.idle.append(worker)
    if failure:
        try:
            raise failure
        finally:
            del failure  # or its traceback would hold the request until a collection
    return result


def is_in_greenlet() -> bool:
    return type(getcurrent()) is _Worker


def wait(awaited: Awaitable[Result]) -> Result | None:
    """`await`, for work that runs `in_greenlet`."""
    return getcurrent().parent.switch(awaited)
