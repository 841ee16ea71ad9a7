"""Keeps a coordinator at its index's newest generation, whoever commits it."""

import threading
from collections.abc import Callable
from time import perf_counter

from coordinator.routing.router import Router
from coordinator.search.call import Call
from coordinator.search.view import IndexView
from coordinator.telemetry.logs import Log
from latefleet.api.errors import DeadlineExceeded, LatefleetError, Unavailable
from latefleet.api.specs import check_reached
from latefleet.index.leases import Lease
from latefleet.index.reader import Index
from latefleet.index.updates.cleanup import keep_cache_trimmed

_POLL_SECONDS = {True: 0.25, False: 1.0}  # by whether the index is in a folder
_FAST_POLL_SECONDS = 0.01
_RETRY_SECONDS = 5.0


class Follower:
    """Writes are served at once. New segments, or a new model, are first loaded beside the old."""

    def __init__(self, router: Router, log: Log) -> None:
        self._router, self._log = router, log
        self.newest = router.view.index
        self._lease = Lease(self.newest.store, self.newest.generation)
        self._view_changed = threading.Condition()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._next: IndexView | None = None
        self._loading_since = 0.0  # when replicas were first asked to load `_next`
        self._faults: dict[str, str] = {}  # error messages, by log event
        keep_cache_trimmed(self.newest.store, self._closed)
        threading.Thread(target=self._run, name="follower", daemon=True).start()

    def reach(self, generation: int, call: Call) -> None:
        """Returns when new searches see `generation`."""
        if generation and not self._serves(generation):
            self.publish(generation, call)

    def publish(self, generation: int, call: Call, known: Index | None = None) -> None:
        """Like `reach`, for a new commit. `known` is the writer's index, which saves a read."""
        try:
            self._catch_up(known)
        except OSError as error:
            raise Unavailable(f"cannot read the index: {error}") from None
        with self._view_changed:
            while not self._serves(generation):
                check_reached(generation, self.newest.generation)
                self._wake.set()
                if fault := self._faults.get("switch_failed"):
                    raise Unavailable(f"generation {generation} is stored, but not served: {fault}")
                if call.cancelled or self._closed.is_set() or perf_counter() > call.deadline:
                    raise DeadlineExceeded(f"generation {generation} is stored, and still loading")
                self._view_changed.wait(0.05)

    @property
    def fault(self) -> str:
        """Why searches may be seeing an old generation, or "" if nothing has failed."""
        return next(iter(list(self._faults.values())), "")

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._lease.close()

    def _serves(self, generation: int) -> bool:
        index = self._router.view.index
        return index.generation >= generation and index.history is self.newest.history

    def _catch_up(self, known: Index | None = None) -> None:
        with self._view_changed:
            before = self.newest
            self.newest = before.newest(known, quick=known is not None)
            if self.newest.history is not before.history:
                numbers = {"generation": self.newest.generation, "was": before.generation}
                self._log.write("warning", "index_replaced", **numbers)
            self._serve(self._router.view.advanced(self.newest))
        if self._next is None and not _is_mapped(self._router.view, self.newest):
            self._wake.set()

    def _serve(self, view: IndexView) -> None:
        if view is not self._router.view:
            self._router.set_view(view)
            self._lease.generation = view.base_index.generation
            self._view_changed.notify_all()

    def _run(self) -> None:
        pause = 0.0
        while not self._closed.is_set():
            self._wake.wait(pause)
            if self._attempt("index_unreadable", self._catch_up):
                self._attempt("switch_failed", self._load_new_base)
            self._wake.clear()
            pause = _POLL_SECONDS[self.newest.store.is_local]
            if "switch_failed" in self._faults and self._next is None:
                self._closed.wait(_RETRY_SECONDS)
            elif self._next is not None and not self._faults:
                pause = _FAST_POLL_SECONDS if perf_counter() < self._loading_since + 1 else pause

    def _attempt(self, event: str, step: Callable[[], None]) -> bool:
        """Runs a step, and logs a new failure once. The current generation keeps serving."""
        try:
            step()
        except Exception as error:
            fault = str(error) if isinstance(error, LatefleetError) else repr(error)
            if self._faults.get(event) != fault:
                self._log.write("error", event, error=fault)
            self._faults[event] = fault
            return False
        self._faults.pop(event, None)
        return True

    def _load_new_base(self) -> None:
        current, newest = self._router.view, self.newest
        if self._next is None or self._next.index.epoch != newest.epoch:
            self._next = self._router.upcoming = None
            if _is_mapped(current, newest):
                return
            encoding = current.encoding.following(newest)
            if encoding is not current.encoding:
                encoding.warm()
            self._next, self._loading_since = IndexView.of(newest, encoding), perf_counter()
        if self._router.has_loaded(self._next):
            with self._view_changed:
                self._serve(self._next.advanced(self._router.view.index).advanced(self.newest))
                self._next = self._router.upcoming = None
            if current.index.epoch != newest.epoch:
                self._log.write("info", "switched", generation=self._router.view.generation)


def _is_mapped(view: IndexView, index: Index) -> bool:
    """Whether the view is of that index, and already uses its current segments."""
    return view.index.history is index.history and view.key.base == index.manifest.base_digest
