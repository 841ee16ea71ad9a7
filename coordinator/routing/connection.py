"""Open streams to one process of a shard."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import grpc

from latefleet.api.status import ViewKey
from latefleet.v1 import shard_pb2, shard_pb2_grpc
from shard_worker.rpc.secret import Secret

_EXCHANGE = "/latefleet.v1.Shard/Exchange"
Inbox = SimpleQueue[tuple["Stream", shard_pb2.ShardReply | None]]  # None: the stream has ended


class Stream:
    """Carries one request at a time, so a slow search never holds up another."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._inbox: Inbox | None = None
        self.keeper: object = None  # stands for the call whose queries the shard keeps for it
        self.rpc = connection.exchange(self._relay(), metadata=connection.metadata)
        self.rpc.add_done_callback(self._end)

    def send(self, request: bytes, inbox: Inbox) -> None:
        self._inbox = inbox
        self._requests.put(request)
        if self.rpc.done():
            self._end(self.rpc)

    def resume(self, keeper: object, request: bytes, inbox: Inbox) -> bool:
        """Sends a request if the stream is idle, and nobody but `keeper` has used it since."""
        try:
            self._connection.idle.remove(self)
        except ValueError:
            return False
        if self.keeper is not keeper or self.rpc.done():
            self._connection.idle.append(self)
            return False
        self._connection.busy.add(self)
        self.send(request, inbox)
        return True

    def release(self) -> None:
        """Once its reply has come, makes the stream free for the next request."""
        self._inbox = None
        self._connection.busy.discard(self)
        self._connection.idle.append(self)

    def cancel(self) -> None:
        """The shard stops working on the request."""
        self._inbox = None
        self._connection.busy.discard(self)
        self.rpc.cancel()

    def _relay(self) -> Iterator[bytes]:
        """gRPC reads requests from this on a thread of its own, which also awaits the replies."""
        with suppress(grpc.RpcError, StopIteration):
            for request in iter(self._requests.get, None):
                yield request
                self._deliver(next(self.rpc))

    def _end(self, rpc: grpc.Future) -> None:
        self._requests.put(None)
        self._deliver(None)

    def _deliver(self, reply: shard_pb2.ShardReply | None) -> None:
        if (inbox := self._inbox) is not None:
            inbox.put((self, reply))


class Connection:
    """Thread-safe. It keeps as many streams as there have been requests at once."""

    def __init__(self, address: str, secret: Secret) -> None:
        self._channel = secret.channel(address)
        self.stub = shard_pb2_grpc.ShardStub(self._channel)
        # Requests are given as bytes, so that one can go to many shards.
        self.exchange = self._channel.stream_stream(
            _EXCHANGE, None, shard_pb2.ShardReply.FromString
        )
        self.metadata = secret.metadata
        self.idle: list[Stream] = []
        self.busy: set[Stream] = set()

    def send(self, request: bytes, inbox: Inbox) -> Stream:
        """Returns at once. The caller must in the end release the stream, or cancel it."""
        try:
            while (stream := self.idle.pop(0)).rpc.done():  # as all are when a connection is reset
                pass
        except IndexError:
            stream = Stream(self)
        self.busy.add(stream)
        stream.send(request, inbox)
        return stream

    def heartbeat(self, views: Iterable[ViewKey], timeout: float) -> shard_pb2.HeartbeatResponse:
        wanted = shard_pb2.HeartbeatRequest(
            views=[shard_pb2.ViewKey(**view._asdict()) for view in views]
        )
        return self.stub.Heartbeat(wanted, timeout=timeout, metadata=self.metadata)

    def close(self) -> None:
        """Fails every request that is still waiting."""
        self._channel.close()
