"""One replica of a shard, followed by heartbeats.

The coordinator sets no deadline on a search, because an exhaustive one may rightly take minutes.
Heartbeats have one, and a replica that misses it fails every search that waits on it.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from math import inf
from time import perf_counter

import grpc

from coordinator.control import Endpoint
from coordinator.routing.connection import Connection, Deliver, Stream
from latefleet.api.status import READY, UNAVAILABLE, ViewKey
from shard_worker.rpc.secret import Secret

HEARTBEAT_SECONDS = 0.25
OVERDUE_SECONDS = 0.2  # a heartbeat that takes longer gets the replica's requests hedged
SILENCE_SECONDS = 3.0  # and one that takes this long fails them
AVOID_SECONDS = 2.0
_CHANGING = ("device", "documents", "vectors", "generation", "memory_bytes")


class Replica:
    def __init__(
        self,
        endpoint: Endpoint,
        secret: Secret,
        on_change: Callable[[], None],
        wanted: Callable[[], list[ViewKey]],
    ) -> None:
        """It is unavailable until its first heartbeat. `on_change` hears of each change.

        Heartbeats tell it the `wanted` views: the one that is searched, and any that will be.
        """
        self._wanted, self._woken = wanted, threading.Event()
        self.bases: frozenset[int] = frozenset()  # those that it has loaded
        self.fault = ""  # why it cannot make a wanted view
        self._is_behind = False
        self.status = replace(endpoint.status, state=UNAVAILABLE)
        self.down_since = inf
        self.first_heard = threading.Event()  # its first heartbeat has ended, either way
        self.closed = threading.Event()
        self._address, self._secret, self._on_change = endpoint.address, secret, on_change
        self._connection = Connection(self._address, secret)
        self._asked = inf  # when the heartbeat that is under way began
        self._avoided_until = 0.0
        self._retired = False
        threading.Thread(target=self._watch, name="heartbeat", daemon=True).start()

    @property
    def ready(self) -> bool:
        return self.status.state == READY

    def overdue(self, now: float) -> bool:
        return now - self._asked > OVERDUE_SECONDS

    def load(self, now: float) -> tuple[bool, bool, bool, int]:
        """The replica for which this is least gets the next request."""
        avoided = now < self._avoided_until
        return self.overdue(now), self._is_behind, avoided, len(self._connection.busy)

    def wake(self) -> None:
        """Sends the next heartbeat now."""
        self._woken.set()

    def avoid(self) -> None:
        self._avoided_until = perf_counter() + AVOID_SECONDS

    def send(self, request: bytes, deliver: Deliver) -> Stream:
        return self._connection.send(request, deliver)

    def retire(self) -> None:
        """Closes it once its requests have ended."""
        self._retired = True

    def close(self) -> None:
        self.closed.set()
        self.wake()

    def _watch(self) -> None:
        while not self.closed.is_set():
            was_ready = self.ready
            self._woken.clear()
            self._beat()
            self.first_heard.set()
            if self.ready != was_ready:
                self._on_change()
            self._woken.wait(HEARTBEAT_SECONDS)
            if self._retired and not self._connection.busy:
                self.close()
        self._connection.close()

    def _beat(self) -> None:
        known, wanted = self.status, self._wanted()
        self._asked = perf_counter()
        try:
            reply = self._connection.heartbeat(wanted, SILENCE_SECONDS)
            heard = reply.status
            if (heard.shard, heard.pid) != (known.shard, known.pid):
                return self._lose("another shard has its port")
        except grpc.RpcError as error:
            silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            self._lose(f"no heartbeat for {SILENCE_SECONDS:g} s" if silent else error.details())
        else:
            self.bases, self.fault = frozenset(reply.bases), reply.fault
            self._is_behind = wanted[0].base not in self.bases
            news = {name: getattr(heard, name) for name in _CHANGING}
            fault = reply.fault or known.last_error
            self.status = replace(known, state=READY, last_error=fault, **news)
            self.down_since = inf
        finally:
            self._asked = inf

    def _lose(self, reason: str) -> None:
        self.status = replace(self.status, state=UNAVAILABLE, last_error=reason)
        self.down_since = min(self.down_since, perf_counter())
        lost, self._connection = self._connection, Connection(self._address, self._secret)
        lost.close()
