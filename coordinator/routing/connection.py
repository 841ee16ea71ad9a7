"""Open streams to one process of a shard.

All streams run on one event loop. With gRPC's blocking API each needs threads of its own, and an
exchange costs twice the CPU time in switching between them.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import grpc

from coordinator.event_loop import shared_loop
from latefleet.api.status import ViewKey
from latefleet.v1 import shard_pb2, shard_pb2_grpc
from shard_worker.rpc.secret import Secret

_EXCHANGE = "/latefleet.v1.Shard/Exchange"
# Called on the event loop, with the reply or with the error that ended the stream.
Deliver = Callable[["Stream", shard_pb2.ShardReply | grpc.aio.AioRpcError], None]


class Stream:
    """Carries one request at a time, so a slow search never holds up another."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._rpc: Any = None
        self._exchange: asyncio.Task | None = None  # kept, since the loop holds tasks weakly
        self.keeper: object = None  # stands for the call whose queries the shard keeps for it

    @property
    def has_ended(self) -> bool:
        return self._rpc is not None and self._rpc.done()

    def send(self, request: bytes, deliver: Deliver) -> None:
        def start() -> None:
            self._exchange = asyncio.create_task(self._carry(request, deliver))

        self._connection.busy.add(self)
        self._connection.loop.post(start)

    def resume(self, keeper: object, request: bytes, deliver: Deliver) -> bool:
        """Sends a request if the stream is idle, and nobody but `keeper` has used it since."""
        try:
            self._connection.idle.remove(self)
        except ValueError:
            return False
        if self.keeper is not keeper or self.has_ended:
            self._connection.idle.append(self)
            return False
        self.send(request, deliver)
        return True

    def release(self) -> None:
        """Once its reply has come, makes the stream free for the next request."""
        self._connection.busy.discard(self)
        self._connection.idle.append(self)

    def cancel(self) -> None:
        """The shard stops working on the request."""

        def stop() -> None:
            if self._rpc is not None:
                self._rpc.cancel()
            elif self._exchange is not None:
                self._exchange.cancel()

        self._connection.busy.discard(self)
        self._connection.loop.post(stop)

    async def _carry(self, request: bytes, deliver: Deliver) -> None:
        try:
            self._rpc = rpc = self._rpc or self._open()
        except grpc.aio.UsageError as error:  # a failed heartbeat closed the channel meanwhile
            return deliver(self, _failure(grpc.StatusCode.UNAVAILABLE, str(error)))
        # However the stream ends, its status says why.
        with suppress(Exception, asyncio.CancelledError):
            await rpc.write(request)
            if (reply := await rpc.read()) is not grpc.aio.EOF:
                return deliver(self, reply)
        rpc.cancel()
        deliver(
            self, _failure(await rpc.code(), await rpc.details(), await rpc.trailing_metadata())
        )

    def _open(self) -> Any:
        rpc, first = self._connection.open_stream(), self._exchange
        assert first is not None
        # gRPC's first `write` waits for ever if the stream is cancelled before it has started.
        rpc.add_done_callback(lambda rpc: rpc.cancelled() and first.cancel())
        return rpc


class Connection:
    """Thread-safe. It keeps as many streams as there have been requests at once."""

    def __init__(self, address: str, secret: Secret) -> None:
        self._address, self._secret, self.loop = address, secret, shared_loop()
        self.idle: list[Stream] = []
        self.busy: set[Stream] = set()

    def send(self, request: bytes, deliver: Deliver) -> Stream:
        """Returns at once. The caller must in the end release the stream, or cancel it."""
        try:
            while (stream := self.idle.pop(0)).has_ended:  # as all have when a connection is reset
                pass
        except IndexError:
            stream = Stream(self)
        stream.send(request, deliver)
        return stream

    def heartbeat(self, views: Iterable[ViewKey], timeout: float) -> shard_pb2.HeartbeatResponse:
        keys = [shard_pb2.ViewKey(**view._asdict()) for view in views]

        async def ask() -> shard_pb2.HeartbeatResponse:
            request, metadata = shard_pb2.HeartbeatRequest(views=keys), self._secret.metadata
            return await self._stub.Heartbeat(request, timeout=timeout, metadata=metadata)

        return self.loop.start(ask()).result()

    def close(self) -> None:
        """Fails every request that is still waiting."""

        async def close() -> None:
            await self._channel.close()

        self.loop.start(close()).result()

    def open_stream(self) -> Any:
        """Only on the event loop. Requests are bytes, so that one can go to many shards."""
        exchange = self._channel.stream_stream(_EXCHANGE, None, shard_pb2.ShardReply.FromString)
        return exchange(metadata=self._secret.metadata)

    @cached_property
    def _channel(self) -> Any:
        return self._secret.channel(grpc.aio, self._address)

    @cached_property
    def _stub(self) -> Any:
        return shard_pb2_grpc.ShardStub(self._channel)


def _failure(code: grpc.StatusCode, details: str, trailers: Any = None) -> grpc.aio.AioRpcError:
    empty = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(code, empty, trailers or empty, details)
