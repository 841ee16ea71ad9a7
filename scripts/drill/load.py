"""Clients that keep searching while something happens to the cluster."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Any, Self

import numpy as np

from latefleet import Client, LatefleetError, SearchResult
from latefleet.api.requests import CheckedQuery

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
                    if not self._judge(position, client.search(query, timeout=30, use_cache=False)):
                        self._wrong.append(position)
                except LatefleetError as error:
                    self._errors.append(str(error))
                self._seconds.append(time.perf_counter() - start)
                if self._stopped.wait(_PAUSE_SECONDS):
                    return
