"""Follows the controller's routes. A request keeps the layout that it began with."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from time import perf_counter

from coordinator.call import Call
from coordinator.control import Routes
from coordinator.encoding import QueryEncoding
from coordinator.remote import RemoteShards
from coordinator.replica import Replica
from coordinator.searcher import Searcher
from latefleet.status import Status
from shard_worker.secret import Secret


@dataclass(eq=False, slots=True)
class _Layout:
    routes: Routes
    shards: RemoteShards
    searcher: Searcher
    calls: set[Call] = field(default_factory=set)


class Router:
    """One thread calls `follow`; any may call the rest, once `routes` is set."""

    def __init__(
        self, index: Status, encoding: QueryEncoding, secret: Secret, on_change: Callable[[], None]
    ) -> None:
        self._index, self._encoding, self._secret = index, encoding, secret
        self._on_change = on_change
        self._lock = threading.Lock()
        self._layouts: list[_Layout] = []  # the last serves, and those before it drain
        self._replicas: dict[str, Replica] = {}
        self._retired: list[tuple[str, Replica]] = []

    @property
    def routes(self) -> Routes | None:
        """Those that new searches follow."""
        return self._layouts[-1].routes if self._layouts else None

    def follow(self, routes: Routes) -> None:
        """Changes to another number of shards only if each answers. Call it again until it has."""
        if routes is not self.routes:
            self._connect(routes)
            self._adopt(routes)
            self._on_change()
        with self._lock:
            *older, newest = self._layouts
            self._layouts = [*(layout for layout in older if layout.calls), newest]
        kept = [routes, *(layout.routes for layout in self._layouts)]
        for name in self._replicas.keys() - {e.name for each in kept for e in each.endpoints}:
            self._retired.append((name, self._replicas.pop(name)))
            self._retired[-1][1].retire()
        self._retired = [each for each in self._retired if not each[1].closed.is_set()]

    @contextmanager
    def searcher(self, call: Call) -> Iterator[Searcher]:
        with self._lock:
            layout = self._layouts[-1]
            layout.calls.add(call)
        try:
            yield layout.searcher
        finally:
            layout.calls.discard(call)

    def status(self) -> Status:
        layout = self._layouts[-1]
        rows = [*layout.shards.status(), *layout.routes.awaited]
        rows.sort(key=lambda row: (row.shard, row.replica))
        return replace(self._index, replicas=layout.routes.replicas, shards=tuple(rows))

    def ready_replicas(self) -> list[int]:
        """By shard."""
        sets = self._layouts[-1].shards.sets
        return [sum(replica.ready for replica in each.replicas) for each in sets]

    def using(self) -> frozenset[str]:
        return frozenset([*self._replicas, *(name for name, _ in self._retired)])

    def down(self) -> dict[str, tuple[float, str]]:
        return {
            name: (perf_counter() - since, replica.status.last_error)
            for name, replica in self._replicas.items()
            if (since := replica.down_since) < inf
        }

    def close(self) -> None:
        for _, replica in [*self._replicas.items(), *self._retired]:
            replica.close()

    def _connect(self, routes: Routes) -> None:
        for endpoint in routes.endpoints:
            if endpoint.name not in self._replicas:
                self._replicas[endpoint.name] = Replica(endpoint, self._secret, self._on_change)
        for endpoint in routes.endpoints:
            self._replicas[endpoint.name].greeted.wait()

    def _adopt(self, routes: Routes) -> None:
        by_shard: list[list[Replica]] = [[] for _ in routes.sizes]
        for endpoint in routes.endpoints:
            by_shard[endpoint.status.shard].append(self._replicas[endpoint.name])
        if self.routes is not None and self.routes.sizes == routes.sizes:
            self._layouts[-1].shards.assign(by_shard)
            self._layouts[-1].routes = routes
        elif self.routes is None or all(any(r.ready for r in each) for each in by_shard):
            shards = RemoteShards(routes.sizes, by_shard)
            searcher = Searcher(self._index, shards, self._encoding)
            with self._lock:
                self._layouts = [*self._layouts, _Layout(routes, shards, searcher)]
