"""Measures the cascade's recall on a sample of live searches."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import Full, Queue
from random import random
from time import perf_counter

from coordinator.diagnostics.measures import share_kept
from coordinator.routing.router import Router
from coordinator.search.call import Call
from coordinator.search.root import RootSearcher
from coordinator.telemetry.logs import Log
from latefleet.api.errors import LatefleetError
from latefleet.api.filters import Filter, within
from latefleet.api.requests import CheckedQuery
from latefleet.api.specs import Scope, SearchSpec

_WAITING = 16
_LOWEST_PRIORITY = 19
_REST = 9  # pauses this many times as long as an audit took, to run a tenth of the time at most


class Auditor:
    def __init__(
        self, share: float, router: Router, record: Callable[[float | None], None], log: Log
    ) -> None:
        """`record` takes each recall, or None for a sampled search that was not audited."""
        self._share, self._router, self._record, self._log = share, router, record, log
        self._waiting: Queue[tuple[CheckedQuery, SearchSpec] | None] = Queue(_WAITING)
        self._closed, self._call = threading.Event(), Call()
        threading.Thread(target=self._work, name="audit", daemon=True).start()

    def offer(self, queries: list[CheckedQuery], spec: SearchSpec, scope: Filter | None) -> None:
        """Samples the queries of a search that was answered. It never waits."""
        spec = spec._replace(scope=Scope(within(spec.scope.filter, scope), spec.scope.ids))
        for query in queries:
            if random() < self._share and not spec.settings.exhaustive:
                try:
                    self._waiting.put_nowait((query, spec))
                except Full:
                    self._record(None)

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()
        with suppress(Full):
            self._waiting.put_nowait(None)

    def _work(self) -> None:
        while (sampled := self._waiting.get()) and not self._closed.is_set():
            started, call, recall = perf_counter(), Call(), None
            self._call = call
            try:
                with self._router.root(call) as root:
                    recall = measure(root, *sampled, call)
            except Exception as error:
                if not isinstance(error, LatefleetError):  # whose message may quote the query
                    self._log.write("error", "audit_failed", error=repr(error))
            self._record(recall)
            self._closed.wait(_REST * (perf_counter() - started))


def measure(root: RootSearcher, query: CheckedQuery, spec: SearchSpec, call: Call) -> float:
    """Repeats the search too, since the index may have changed since it was answered."""
    vectors = root.view.encoding.encode([query], spec.query_maxlen)

    def ids(exhaustive: bool) -> list[str]:
        settings = replace(spec.settings, exhaustive=exhaustive, allow_partial=False)
        plain = SearchSpec(settings, spec.scope, fields=(), use_defaults=spec.use_defaults)
        call.lower_priority(_LOWEST_PRIORITY if exhaustive else 0)
        return list(root.search([*vectors], plain, call)[0].ids)

    return share_kept(ids(exhaustive=False), ids(exhaustive=True))
