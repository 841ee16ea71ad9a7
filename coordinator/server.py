"""A coordinator on its public port, with health and reflection."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coordinator.control import PendingScale, Report, Routes
from coordinator.diagnostics.audit import Auditor
from coordinator.processes.metrics import CombinedMetrics, as_lists
from coordinator.processes.siblings import Process, Siblings
from coordinator.routing.router import Router
from coordinator.rpc.access import Access
from coordinator.rpc.admission import Gate, RequestPool
from coordinator.rpc.management import AdminService, IndexingService
from coordinator.rpc.port import Port
from coordinator.rpc.request_scope import RequestScopes
from coordinator.rpc.responses import fill_response
from coordinator.rpc.retrieval import RetrievalService
from coordinator.scans.generations import OpenScans
from coordinator.search.call import Call
from coordinator.search.root import RootSearcher
from coordinator.search.shards import LocalShards
from coordinator.search.view import IndexView
from coordinator.telemetry.logs import Log
from coordinator.telemetry.metrics import Gauges, Metrics
from coordinator.telemetry.observer import Observer
from coordinator.updates.follower import Follower
from coordinator.updates.writer import IndexWriter
from latefleet.api.errors import Unavailable
from latefleet.api.settings import MAX_CONCURRENT, MAX_QUEUED
from latefleet.api.specs import search_spec
from latefleet.api.status import Status
from latefleet.v1 import admin_pb2, indexing_pb2, retrieval_pb2
from shard_worker.rpc.secret import Secret

if TYPE_CHECKING:
    from coordinator.web.server import WebServer

DRAIN_SECONDS = 25  # under the 30 that Kubernetes allows by default
_WRITES_AT_ONCE, _WRITES_QUEUED = 4, 124
_LEAST_BACKLOG = 256  # it holds for writes and health checks too
_RETRIEVAL = retrieval_pb2.DESCRIPTOR.services_by_name["Retrieval"].full_name
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
_INDEXING = indexing_pb2.DESCRIPTOR.services_by_name["Indexing"].full_name


@dataclass(frozen=True, slots=True)
class ServerOptions:
    listen: tuple[str, int]
    metrics: tuple[str, int] | None = None
    access: Access = field(default_factory=Access)
    max_concurrent: int = MAX_CONCURRENT
    max_queued: int = MAX_QUEUED
    log_requests: bool = False
    http: tuple[str, int] | None = None
    http_names: tuple[str, ...] = ()  # that it answers to with neither tokens nor TLS
    audit: float = 0.0  # the share of searches to audit; needs `metrics`
    process: Process = field(default_factory=Process)
    health: tuple[str, int] | None = None  # health checks alone, without TLS, for Kubernetes


class CoordinatorServer:
    """Warms the model and the kernels when it is made, and opens its port on its first routes."""

    def __init__(
        self,
        view: IndexView,
        secret: Secret,
        options: ServerOptions,
        log: Log,
    ) -> None:
        _warm(view)
        self.address: str | None = None
        self._metrics_address: str | None = None
        self._options, self._log = options, log
        self._port: Port | None = None
        self._publishing = threading.Lock()
        self._router = Router(view, secret, self._publish_health)
        self._follower = Follower(self._router, log)
        self._scans = OpenScans()
        self._changes = IndexWriter(self._router, self._follower, log)
        self._siblings = None
        if options.process.total > 1:
            self._siblings = self._changes.siblings = Siblings(
                options.process, self._follower.publish, self._read_metrics, self._changes.maintain
            )
            # The writes from before the others could reach this process, even across a switch.
            self._follower.publish(view.index.newest().generation, Call())
        self._write_threads = RequestPool(_WRITES_AT_ONCE, _WRITES_QUEUED)
        self._pending_scale = PendingScale()
        self._threads = RequestPool(options.max_concurrent, options.max_queued)
        self._metrics = Metrics(self._gauges) if options.metrics else None
        self._observer = Observer(log, options.log_requests, self._metrics)
        self._gate = Gate(
            options.access, self._threads, self._write_threads, self._observer.refused
        )
        self._auditor = None
        if self._metrics and options.audit:
            self._auditor = Auditor(options.audit, self._router, self._metrics.audited, log)
        self.web: WebServer | None = None
        self.routes: Routes | None = None  # the newest that it was given

    def sync(self, routes: Routes | None, refusals: Mapping[str, str | None]) -> Report:
        """Takes the controller's news, in which None leaves the routes as they are."""
        self.routes = routes or self.routes
        if self.routes is not None:
            self._router.follow(self.routes)
            if self._port is None:
                self._open()
        self._pending_scale.answer(refusals)
        return Report(
            self.address,
            self._metrics_address,
            self.web.address if self.web else None,
            self.routes.version if self.routes else 0,
            self._router.routes is self.routes,
            self._router.using(),
            self._router.down(),
            self._pending_scale.request,
            self._log.take(),
        )

    def drain(self) -> tuple[str, ...]:
        """Takes no more calls, finishes those that it has, and returns the last of its log."""
        if self._port:
            self._port.announce_stop()
        self._pending_scale.close()
        if self._auditor:
            self._auditor.close()
        if self.web:
            self.web.stop()
        if self._port:
            self._port.stop(DRAIN_SECONDS, lambda: self._threads.held + self._write_threads.held)
        if self.web:
            self.web.close()
        if self._metrics and self._metrics_address:
            self._metrics.close()
        if self._siblings:
            self._siblings.close()
        self._changes.close()
        self._scans.close()
        self._follower.close()
        self._router.close()
        self._observer.close()
        return self._log.take()

    def _open(self) -> None:
        call = Call()
        with self._router.root(call) as root, suppress(Unavailable):
            root.search([_any_query(root.view)], search_spec(10), call)  # opens the first streams
        with self._ports() as ports:
            self._listen(ports[0], ports[-1])

    def _ports(self) -> AbstractContextManager[list[int]]:
        """For gRPC and, if it is served, HTTP."""
        addresses = [each for each in (self._options.listen, self._options.http) if each]
        if self._siblings:
            return self._siblings.shared_ports(addresses)
        return nullcontext([port for _, port in addresses])

    def _listen(self, port: int, http_port: int) -> None:
        options, gate, requests = self._options, self._gate, RequestScopes(self._observer)
        reads = RetrievalService(self._router, self._follower, self._scans, requests, self._auditor)
        servicers = {
            _RETRIEVAL: reads,
            _INDEXING: IndexingService(self._changes, requests, reads.count),
            _ADMIN: AdminService(self._status, self._pending_scale, self._changes, reads.count),
        }
        backlog = max(options.max_concurrent + options.max_queued, _LEAST_BACKLOG)
        address, shared = (options.listen[0], port), bool(self._siblings)
        opened = Port(address, servicers, gate, options.access, backlog, shared)
        if self._metrics and options.metrics and options.process.number == 0:
            total = options.process.total
            combined = CombinedMetrics(self._siblings.metrics, total) if self._siblings else None
            shown = combined or self._metrics.registry
            self._metrics_address = self._metrics.serve(*options.metrics, shown)
        if options.http:
            self.web = self._open_web((options.http[0], http_port), servicers, gate)
        self._port = opened
        self._publish_health()
        opened.start()
        if options.health:
            opened.serve_health(*options.health)
        self.address = opened.address

    def _open_web(
        self, address: tuple[str, int], servicers: Mapping[str, object], gate: Gate
    ) -> "WebServer":
        from coordinator.web.application import make_application  # aiohttp is slow to import
        from coordinator.web.server import WebServer

        access = self._options.access
        names = None if access.roles or access.certificate else self._options.http_names
        application = make_application(servicers, gate.admit, self._is_ready, names)
        return WebServer(application, *address, access, DRAIN_SECONDS, bool(self._siblings))

    def _read_metrics(self) -> list[Any]:
        return as_lists(self._metrics.registry) if self._router.routes and self._metrics else []

    def _status(self) -> Status:
        status, fault = self._router.status(), self._follower.fault
        stale = f"searches may be out of date, since the index cannot be followed: {fault}"
        return replace(status, advice=stale) if fault else status

    def _is_ready(self) -> bool:
        return self._router.routes is not None and all(self._router.ready_replicas())

    def _gauges(self) -> Gauges:
        assert self._router.routes is not None
        wanted = self._router.routes.replicas
        is_stale = bool(self._follower.fault)
        return Gauges(
            self._router.ready_replicas(),
            wanted,
            self._threads.held,
            is_stale,
            self._router.retries,
            self._gate.is_flooded,
        )

    def _publish_health(self) -> None:
        with self._publishing:
            if self._port:
                self._port.set_ready(self._is_ready())


def _warm(view: IndexView) -> None:
    view.encoding.warm()
    # A search of no shards compiles the event loop's kernels, while the real shards still load.
    [answer] = RootSearcher(view, LocalShards([])).search([_any_query(view)], search_spec(10))
    fill_response(retrieval_pb2.SearchResponse(), answer, "")


def _any_query(view: IndexView) -> np.ndarray:
    return np.eye(1, view.index.dim, dtype=np.float32)
