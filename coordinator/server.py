"""A coordinator on its public port, with health and reflection."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from coordinator.encoding import QueryEncoding
from coordinator.remote import RemoteShards
from coordinator.replica import Locate
from coordinator.searcher import Searcher
from coordinator.service import AdminService, RetrievalService
from latefleet.status import READY, Status
from latefleet.transport import bind_server
from latefleet.v1 import admin_pb2, admin_pb2_grpc, retrieval_pb2, retrieval_pb2_grpc

CONCURRENT_REQUESTS = 64  # later ones queue
_RETRIEVAL = retrieval_pb2.DESCRIPTOR.services_by_name["Retrieval"].full_name
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name


class CoordinatorServer:
    """Opens its port only once the model and every shard are loaded and warm."""

    def __init__(
        self,
        index: Status,
        encoding: QueryEncoding,
        locators: Sequence[Locate],
        secret: str,
        host: str,
        port: int,
    ) -> None:
        self._health = health.HealthServicer()
        self._publishing = threading.Lock()
        self._server = None
        encoding.warm()  # the shards load meanwhile, in their own processes
        self._shards = RemoteShards(locators, secret, self._publish_health)
        try:
            searcher = Searcher(index, self._shards, encoding)
            searcher.search(np.eye(1, index.dim, dtype=np.float32))  # opens the first streams
            threads = _RequestThreads(CONCURRENT_REQUESTS, "request")
            server, self.address = bind_server(host, port, threads)
        except BaseException:
            self._shards.close()
            raise
        retrieval = RetrievalService(searcher, threads.arrived)
        retrieval_pb2_grpc.add_RetrievalServicer_to_server(retrieval, server)
        admin_pb2_grpc.add_AdminServicer_to_server(AdminService(searcher), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            (_RETRIEVAL, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )
        self._health.set(_ADMIN, health_pb2.HealthCheckResponse.SERVING)
        self._server = server
        self._publish_health()
        server.start()

    def stop(self) -> None:
        assert self._server is not None
        self._server.stop(grace=None).wait()
        self._shards.close()

    def _publish_health(self) -> None:
        if self._server is None:
            return
        with self._publishing:
            ready = all(shard.state == READY for shard in self._shards.status())
            states = health_pb2.HealthCheckResponse
            for service in (health.OVERALL_HEALTH, _RETRIEVAL):
                self._health.set(service, states.SERVING if ready else states.NOT_SERVING)


class _RequestThreads(ThreadPoolExecutor):
    """Remembers when each request was queued, which gRPC does not tell a handler."""

    _current = threading.local()

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        queued = perf_counter()

        def run() -> Any:
            self._current.arrived = queued
            return function(*args, **kwargs)

        return super().submit(run)

    def arrived(self) -> float:
        return self._current.arrived
