"""Follows the controller's routes. A request keeps the layout and the view it began with."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from time import perf_counter

from coordinator.control import Routes
from coordinator.routing.fan_out import Retries
from coordinator.routing.remote import RemoteShards
from coordinator.routing.replica import Replica
from coordinator.routing.replica_set import ReplicaSet
from coordinator.search.batching import Batcher
from coordinator.search.call import Call
from coordinator.search.root import RootSearcher
from coordinator.search.view import IndexView
from latefleet.api.errors import Unavailable
from latefleet.api.status import Status, ViewKey
from shard_worker.rpc.secret import Secret


@dataclass(eq=False, slots=True)
class _Layout:
    routes: Routes
    sets: list[ReplicaSet]
    root: RootSearcher | None = None  # of the last view that was searched
    calls: set[Call] = field(default_factory=set)


class Router:
    """One thread calls `follow`; any may call the rest, once `routes` is set."""

    def __init__(self, view: IndexView, secret: Secret, on_change: Callable[[], None]) -> None:
        self.view, self._secret = view, secret
        self.upcoming: ViewKey | None = None  # which replicas load beside the view
        self._on_change, self.retries = on_change, Retries()
        self._batcher = Batcher()
        self._lock = threading.Lock()
        self._layouts: list[_Layout] = []  # the last serves, and those before it drain
        self._replicas: dict[str, Replica] = {}
        self._retired: list[tuple[str, Replica]] = []

    @property
    def routes(self) -> Routes | None:
        """The routes that new searches follow."""
        return self._layouts[-1].routes if self._layouts else None

    def follow(self, routes: Routes) -> None:
        """Changes the number of shards only if each is loaded. Call it again until it has."""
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

    def set_view(self, view: IndexView) -> None:
        if self._layouts:  # this may read storage, which a search must not do on the event loop
            view.sizes(len(self._layouts[-1].sets))
        self.view = view
        for replica in list(self._replicas.values()):
            replica.wake()

    def has_loaded(self, view: IndexView) -> bool:
        """Asks replicas to load a view, and says whether all that answer have."""
        self.upcoming = view.key
        sets = self._layouts[-1].sets if self._layouts else []
        if sets:
            view.sizes(len(sets))  # now, so that `set_view` holds up no write
        ready = [replica for each in sets for replica in each.replicas if replica.ready]
        behind = [replica for replica in ready if view.key.base not in replica.bases]
        # A replica that fails to load it is not waited for, if another of its shard has loaded it.
        served = {replica.status.shard for replica in ready if replica not in behind}
        for replica in behind:
            if replica.fault and replica.status.shard not in served:
                raise Unavailable(f"shard {replica.status.shard}: {replica.fault}")
            replica.wake()
        return all(replica.fault for replica in behind)

    @contextmanager
    def root(self, call: Call) -> Iterator[RootSearcher]:
        with self._lock:
            layout, view = self._layouts[-1], self.view
            layout.calls.add(call)
        try:
            if (root := layout.root) is None or root.view is not view:
                sizes = view.sizes(len(layout.sets))
                shards = RemoteShards(layout.sets, view.key, sizes, self.retries)
                root = layout.root = RootSearcher(view, shards, self._batcher)
            yield root
        finally:
            layout.calls.discard(call)

    def status(self) -> Status:
        layout = self._layouts[-1]
        rows = [replica.status for each in layout.sets for replica in each.replicas]
        rows = sorted([*rows, *layout.routes.awaited], key=lambda row: (row.shard, row.replica))
        return replace(self.view.status, replicas=layout.routes.replicas, shards=tuple(rows))

    def ready_replicas(self) -> list[int]:
        """How many each shard has."""
        return [sum(replica.ready for replica in each.replicas) for each in self._layouts[-1].sets]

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
                self._replicas[endpoint.name] = Replica(
                    endpoint, self._secret, self._on_change, self._wanted
                )
        for endpoint in routes.endpoints:
            self._replicas[endpoint.name].first_heard.wait()

    def _wanted(self) -> list[ViewKey]:
        return [self.view.key, *filter(None, [self.upcoming])]

    def _adopt(self, routes: Routes) -> None:
        by_shard: list[list[Replica]] = [[] for _ in range(routes.shards)]
        for endpoint in routes.endpoints:
            by_shard[endpoint.status.shard].append(self._replicas[endpoint.name])
        base = self.view.key.base
        is_loaded = all(any(r.ready and base in r.bases for r in each) for each in by_shard)
        if self.routes is not None and self.routes.shards == routes.shards:
            layout = self._layouts[-1]
        elif self.routes is None or is_loaded:
            self.view.sizes(routes.shards)  # as in `set_view`
            layout = _Layout(routes, [ReplicaSet() for _ in by_shard])
        else:
            return
        for replica_set, members in zip(layout.sets, by_shard, strict=True):
            replica_set.replicas = tuple(members)
        layout.routes, self._batcher.replicas = routes, routes.replicas
        with self._lock:
            self._layouts = [*(each for each in self._layouts if each is not layout), layout]
