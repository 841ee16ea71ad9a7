"""The public gRPC port, with health, reflection and TLS. It runs on the shared event loop."""

import asyncio
from collections.abc import Callable, Mapping

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from coordinator.event_loop import shared_loop
from coordinator.rpc.access import Access
from coordinator.rpc.admission import Gate
from coordinator.rpc.dispatch import Dispatcher
from latefleet.v1 import admin_pb2_grpc, indexing_pb2_grpc, retrieval_pb2_grpc
from latefleet.wire.transport import bind_server

_LAST_REPLIES_SECONDS = 1.0
_STATES = health_pb2.HealthCheckResponse
_RETRIEVAL = "latefleet.v1.Retrieval"
_ADD_SERVICER = {
    _RETRIEVAL: retrieval_pb2_grpc.add_RetrievalServicer_to_server,
    "latefleet.v1.Indexing": indexing_pb2_grpc.add_IndexingServicer_to_server,
    "latefleet.v1.Admin": admin_pb2_grpc.add_AdminServicer_to_server,
}


class Port:
    """Its methods block, so any thread but the loop's may call them."""

    def __init__(
        self,
        address: tuple[str, int],
        servicers: Mapping[str, object],
        gate: Gate,
        access: Access,
        backlog: int,
        shared: bool,
    ) -> None:
        """`servicers` go by their services' full names."""
        self._loop, self._health = shared_loop(), health.aio.HealthServicer()
        self._gate = gate
        self._probes: grpc.aio.Server | None = None

        async def bind() -> tuple[grpc.aio.Server, str]:
            dispatcher, tls = Dispatcher(gate), _credentials(access)
            server, bound = bind_server(
                *address, None, dispatcher, tls, backlog=backlog, shared=shared
            )
            for name, servicer in servicers.items():
                _ADD_SERVICER[name](servicer, server)
                await self._health.set(name, _STATES.SERVING)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            names = (*servicers, health.SERVICE_NAME, reflection.SERVICE_NAME)
            reflection.enable_server_reflection(names, server)
            return server, bound

        self._server, self.address = self._loop.start(bind()).result()

    def start(self) -> None:
        self._loop.start(self._server.start()).result()

    def serve_health(self, host: str, port: int) -> None:
        """On a second port without TLS, which the kubelet cannot speak. Processes may share it."""

        async def serve() -> None:
            dispatcher = Dispatcher(self._gate)  # which knows only of the health service
            self._probes, _ = bind_server(host, port, None, dispatcher, None, shared=True)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._probes)
            await self._probes.start()

        self._loop.start(serve()).result()

    def set_ready(self, ready: bool) -> None:
        for service in (health.OVERALL_HEALTH, _RETRIEVAL):
            state = _STATES.SERVING if ready else _STATES.NOT_SERVING
            self._loop.start(self._health.set(service, state)).result()

    def announce_stop(self) -> None:
        self._loop.start(self._health.enter_graceful_shutdown()).result()

    def stop(self, grace: float, held: Callable[[], int]) -> None:
        """Takes no more calls, and waits up to `grace` seconds while any request is `held`."""

        async def stop() -> None:
            stopped = asyncio.create_task(self._server.stop(grace))
            while held() and not stopped.done():
                await asyncio.wait([stopped], timeout=0.05)
            # A health watch would last the whole grace.
            await asyncio.wait([stopped], timeout=_LAST_REPLIES_SECONDS)
            await self._server.stop(None)
            if self._probes:
                await self._probes.stop(None)

        self._loop.start(stop()).result()


def _credentials(access: Access) -> grpc.ServerCredentials | None:
    """Each new connection gets the certificates that `access` has then."""
    if (first := access.pems) is None:
        return None
    served = None

    def newer() -> grpc.ServerCertificateConfiguration | None:
        nonlocal served
        if (pems := access.pems or first) == served:
            return None
        served = pems
        return grpc.ssl_server_certificate_configuration(
            [(pems.key, pems.certificate)], pems.client_ca
        )

    return grpc.dynamic_ssl_server_credentials(newer(), newer, first.client_ca is not None)
