"""One replica of a shard, followed by heartbeats through its failures and restarts.

A search has no deadline here, because an exhaustive one may rightly take minutes. Heartbeats
have one, and a replica that misses it fails every search that waits on it.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import grpc

from coordinator.connection import Connection, Stream
from latefleet.errors import LatefleetError, Unavailable
from latefleet.status import UNAVAILABLE, ShardStatus
from latefleet.transport import own_error
from latefleet.v1 import shard_pb2

HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 3.0

# Waits until the replica is loaded and returns its address, or raises a LatefleetError.
Locate = Callable[[], str]

_log = logging.getLogger(__name__)


class Replica:
    def __init__(self, locate: Locate, secret: str, on_change: Callable[[], None]) -> None:
        """Waits until the replica first answers. `on_change` hears of each loss and recovery."""
        self._locate = locate
        self._secret = secret
        self._on_change = on_change
        self._stopped = threading.Event()
        self._connection = Connection(locate(), secret)
        try:
            self.status: ShardStatus = self._connection.status(SILENCE_SECONDS)
        except grpc.RpcError as error:
            self._connection.close()
            raise Unavailable(
                f"the shard at {self._connection.address} is loaded, but the coordinator "
                f"cannot reach it: {error.details()}"
            ) from None
        threading.Thread(target=self._watch, name="heartbeat", daemon=True).start()

    def send(self, request: shard_pb2.ShardRequest) -> Stream:
        if self.status.state == UNAVAILABLE:
            raise self._unavailable()
        try:
            return self._connection.send(request)
        except (ValueError, grpc.RpcError):  # the heartbeat closed the channel meanwhile
            raise self._unavailable() from None

    def receive(self, stream: Stream) -> shard_pb2.ShardReply:
        try:
            return stream.receive()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNKNOWN:  # an exception in its handler
                failure = f"shard {self.status.shard} failed: {error.details()}"
                raise LatefleetError(failure) from None
            raise own_error(error) or self._unavailable(error.details()) from None

    def close(self) -> None:
        self._stopped.set()
        self._connection.close()

    def _unavailable(self, details: str = "its connection closed") -> Unavailable:
        status = self.status
        reason = status.last_error if status.state == UNAVAILABLE else details
        return Unavailable(
            f"shard {status.shard} (pid {status.pid} on {status.node}) is unavailable: {reason}. "
            "Retry shortly; `latefleet status` shows when it is back"
        )

    def _watch(self) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            lost = self.status.state == UNAVAILABLE
            try:
                if lost:
                    self._connection = Connection(self._locate(), self._secret)
                status = self._connection.status(SILENCE_SECONDS)
                self.status = replace(status, last_error=self.status.last_error)
            except grpc.RpcError as error:
                silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                self._lose(f"no heartbeat for {SILENCE_SECONDS:g} s" if silent else error.details())
            except LatefleetError as error:
                self._lose(str(error))
            if lost != (self.status.state == UNAVAILABLE) and not self._stopped.is_set():
                news = "is back" if lost else f"is unavailable: {self.status.last_error}"
                _log.warning("shard %d %s", self.status.shard, news)
                self._on_change()
        self._connection.close()

    def _lose(self, reason: str) -> None:
        self.status = replace(self.status, state=UNAVAILABLE, last_error=reason)
        self._connection.close()
