"""Open streams to one process of a shard."""

from queue import SimpleQueue

import grpc

from latefleet import wire
from latefleet.status import ShardStatus
from latefleet.transport import CHANNEL_OPTIONS
from latefleet.v1 import admin_pb2, shard_pb2, shard_pb2_grpc
from shard_worker.secret import secret_metadata


class Stream:
    """Carries one request at a time, so a slow search never holds up another."""

    def __init__(self, connection: "Connection") -> None:
        self._idle = connection.idle
        requests: SimpleQueue[shard_pb2.ShardRequest | None] = SimpleQueue()
        self._replies = connection.stub.Exchange(
            iter(requests.get, None), metadata=connection.metadata
        )
        # gRPC reads the queue on a thread of its own, which must end with the call.
        self._replies.add_done_callback(lambda _: requests.put(None))
        self.send = requests.put
        self.has_ended = self._replies.done

    def receive(self) -> shard_pb2.ShardReply:
        reply = next(self._replies)
        self._idle.append(self)
        return reply

    def cancel(self) -> None:
        self._replies.cancel()


class Connection:
    """Thread-safe. It keeps as many streams as there have been requests at once."""

    def __init__(self, address: str, secret: str) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self.stub = shard_pb2_grpc.ShardStub(self._channel)
        self.metadata = secret_metadata(secret)
        self.idle: list[Stream] = []

    def send(self, request: shard_pb2.ShardRequest) -> Stream:
        """Returns at once. The caller must then receive from the stream, or cancel it."""
        try:
            while (stream := self.idle.pop()).has_ended():  # as all do when a connection is reset
                pass
        except IndexError:
            stream = Stream(self)
        stream.send(request)
        return stream

    def status(self, timeout: float) -> ShardStatus:
        reply = self.stub.Status(admin_pb2.StatusRequest(), timeout=timeout, metadata=self.metadata)
        return wire.decode_shard_status(reply)

    def close(self) -> None:
        """Fails every request that is still waiting."""
        self._channel.close()
