"""Clients that keep searching while something happens to the cluster."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Any, Self

import grpc
import numpy as np

from latefleet import Client, LatefleetError, SearchResult
from latefleet.api.requests import CheckedQuery
from latefleet.api.specs import search_spec
from latefleet.wire import encode_search
from latefleet.wire.transport import open_channel

Judge = Callable[[int, SearchResult], bool]  # whether it is right for the query at that position
_PAUSE_SECONDS = 0.01


class SteadyLoad:
    def __init__(
        self, address: str, queries: Sequence[CheckedQuery], judge: Judge, clients: int = 4
    ) -> None:
        self._address, self._queries, self._judge = address, queries, judge
        self._stopped = threading.Event()
        self._seconds: list[float] = []
        self._errors: list[str] = []
        self._wrong: list[int] = []
        self._threads = ThreadPoolExecutor(clients)
        self._runs = [self._threads.submit(self._search) for _ in range(clients)]

    def __enter__(self) -> Self:
        time.sleep(0.3)
        return self

    def __exit__(self, *exception: object) -> None:
        time.sleep(0.3)
        self._stopped.set()
        for run in self._runs:
            run.result()

    def figures(self) -> dict[str, Any]:
        return {
            "searches": len(self._seconds),
            "failed": len(self._errors),
            "wrong": len(self._wrong),
            "p50_s": float(np.median(self._seconds)),
            "slowest_s": max(self._seconds),
            "errors": sorted(set(self._errors))[:3],
        }

    def _search(self) -> None:
        with Client(self._address) as client:
            for position, query in cycle(enumerate(self._queries)):
                start = time.perf_counter()
                try:
                    if not self._judge(position, client.search(query, timeout=30)):
                        self._wrong.append(position)
                except LatefleetError as error:
                    self._errors.append(str(error))
                self._seconds.append(time.perf_counter() - start)
                if self._stopped.wait(_PAUSE_SECONDS):
                    return


class Flood:
    """Sends ready-made bytes and reads no reply, so that it leaves the cores to the server."""

    def __init__(self, address: str, queries: Sequence[CheckedQuery], k: int) -> None:
        self._channel = open_channel(grpc, address, None)
        self._search = self._channel.unary_unary("/latefleet.v1.Retrieval/Search")
        spec = search_spec(k)
        self._requests = cycle([encode_search(q, spec).SerializeToString() for q in queries])

    def closed_loop(self, clients: int, seconds: float) -> float:
        """Answers a second, when each client waits for its answer and asks again."""
        end = time.perf_counter() + seconds

        def ask(_: int) -> int:
            answered = 0
            while self._search(next(self._requests)) and time.perf_counter() < end:
                answered += 1
            return answered

        with ThreadPoolExecutor(clients) as threads:
            return sum(threads.map(ask, range(clients))) / seconds

    def open_loop(self, rate: float, seconds: float, timeout: float) -> dict[str, Any]:
        """Sends `rate` searches a second without waiting. Counts those that end meanwhile."""
        codes: Counter[str] = Counter()
        refusals: list[float] = []
        in_flight: set[grpc.Future] = set()
        start, sent = time.perf_counter(), 0

        def send() -> None:
            def note(call: grpc.Future) -> None:
                if (now := time.perf_counter()) < start + seconds:
                    codes[call.code().name] += 1
                    if call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                        refusals.append(now - began)
                in_flight.discard(call)

            began = time.perf_counter()
            call = self._search.future(next(self._requests), timeout=timeout)
            in_flight.add(call)
            call.add_done_callback(note)

        while (elapsed := time.perf_counter() - start) < seconds:
            if sent < elapsed * rate:
                send()
                sent += 1
            else:
                time.sleep(0.002)
        while in_flight:
            time.sleep(0.05)
        return {
            "offered_per_s": sent / seconds,
            "answered_per_s": codes["OK"] / seconds,
            "codes": dict(codes),
            "refusal_p50_s": float(np.median(refusals)) if refusals else None,
        }
