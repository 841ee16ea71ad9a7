"""Sends one request to each of some shards, hedging slow replicas and failing over dead ones."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import grpc

from coordinator.routing.connection import Stream
from coordinator.routing.replica import Replica
from coordinator.routing.replica_set import ReplicaSet
from coordinator.search.call import Call
from latefleet.api.errors import LatefleetError, Unavailable
from latefleet.v1 import shard_pb2
from latefleet.wire.transport import own_error

_CHECK_SECONDS = 0.02
_SHARE_OF_DEADLINE = 0.7  # a partial search waits this long for a shard, and then fetches


class ShardCall(NamedTuple):
    """A serialised request."""

    whole: Callable[[], bytes]
    short: bytes | None = None  # will do on a stream whose shard has kept this call's queries
    keeps: bool = False  # it has the shard keep them


class _Attempt(NamedTuple):
    replica: Replica
    sent: float


@dataclass(slots=True)
class Retries:
    """Counts the requests that were sent again, for the metrics."""

    hedges: int = 0
    failovers: int = 0


class FanOut:
    """The rounds of requests of one call, which run one after another."""

    def __init__(
        self, sets: Sequence[ReplicaSet], call: Call, allow_partial: bool, retries: Retries
    ) -> None:
        self._sets, self._call, self._retries = sets, call, retries
        self._allow_partial = allow_partial
        self.missing: dict[int, str] = {}  # the shards given up on, and why
        self._answered: set[int] = set()  # in any round
        # By shard, the stream that answered last. It has the queries while its keeper is the token.
        self._kept: dict[int, tuple[Replica, Stream]] = {}
        self._token = object()
        self._arrived: deque[tuple[Stream, Any, float]] = deque()  # replies, errors, and when

    def run(self, requests: Mapping[int, ShardCall]) -> dict[int, shard_pb2.ShardReply]:
        """Every shard's reply, but for those that are added to `missing`."""
        call, started = self._call, perf_counter()
        self._requests = requests
        self._replies: dict[int, shard_pb2.ShardReply] = {}
        self._tried: dict[int, list[Replica]] = {shard: [] for shard in requests}
        self._waiting: dict[int, dict[Stream, _Attempt]] = {shard: {} for shard in requests}
        self._shard_of: dict[Stream, int] = {}
        give_up_at = inf
        if self._allow_partial:
            give_up_at = started + _SHARE_OF_DEADLINE * (call.deadline - started)
        may_hedge = give_up_at < inf or any(len(self._sets[n].replicas) > 1 for n in self._requests)
        try:
            call.check_cancelled()
            for shard in requests:
                if not self._send(shard):
                    self._give_up(shard, "no replica is ready")
            while self._waiting:
                is_late = not self._sleep(_CHECK_SECONDS if may_hedge else None)
                call.check_cancelled()
                while self._arrived:
                    stream, reply, when = self._arrived.popleft()
                    if stream not in self._shard_of:
                        continue
                    if isinstance(reply, grpc.RpcError):
                        self._fail_over(stream, reply)
                    else:
                        self._accept(stream, reply, when)
                if is_late:
                    self._hedge(give_up_at)
        finally:
            for stream in self._shard_of:
                stream.cancel()
        return self._replies

    def _sleep(self, seconds: float | None) -> bool:
        """Whether it was woken in time."""
        return len(self._arrived) >= len(self._waiting) or self._call.sleep(seconds)

    def _deliver(self, stream: Stream, reply: shard_pb2.ShardReply | grpc.RpcError) -> None:
        """Wakes the call only for the last reply of a round, or for a failure."""
        self._arrived.append((stream, reply, perf_counter()))
        if len(self._arrived) >= len(self._waiting) or isinstance(reply, grpc.RpcError):
            self._call.wake()

    def _send(self, shard: int) -> bool:
        """Sends to the best replica that has not been tried, if there is one."""
        request = self._requests[shard]
        if request.short and (kept := self._kept.get(shard)) and not self._tried[shard]:
            replica, earlier = kept
            if replica.ready and earlier.resume(self._token, request.short, self._deliver):
                return self._await(shard, replica, earlier)
        if (best := self._sets[shard].choose(self._tried[shard])) is None:
            return False
        stream = best.send(request.whole(), self._deliver)
        stream.keeper = self._token if request.keeps else None
        return self._await(shard, best, stream)

    def _await(self, shard: int, replica: Replica, stream: Stream) -> bool:
        self._tried[shard].append(replica)
        self._waiting[shard][stream] = _Attempt(replica, perf_counter())
        self._shard_of[stream] = shard
        return True

    def _accept(self, stream: Stream, reply: shard_pb2.ShardReply, when: float) -> None:
        shard = self._shard_of.pop(stream)
        stream.release()
        answering, sent = self._waiting[shard].pop(stream)
        self._kept[shard] = answering, stream
        overtaken = [each.replica for each in self._waiting[shard].values() if each.sent < sent]
        for replica in overtaken:
            replica.avoid()
        if not self._call.niceness:  # the time of heavy work says nothing of other searches'
            self._sets[shard].note_reply(when - sent, bool(overtaken))
        self._replies[shard] = reply
        self._answered.add(shard)
        self._stop_waiting(shard)

    def _fail_over(self, stream: Stream, rpc: grpc.RpcError) -> None:
        shard = self._shard_of.pop(stream)
        stream.cancel()
        if rpc.code() == grpc.StatusCode.UNKNOWN:  # an exception in its handler
            raise LatefleetError(f"shard {shard} failed: {rpc.details()}")
        if error := own_error(rpc):
            raise error
        self._waiting[shard].pop(stream).replica.avoid()
        if self._waiting[shard]:
            return
        if self._send(shard):
            self._retries.failovers += 1
        else:
            self._give_up(shard, rpc.details())

    def _hedge(self, give_up_at: float) -> None:
        now = perf_counter()
        # If no other shard has answered, the search itself is slow, and a result would be empty.
        others_answer = self._answered - self._waiting.keys() - self.missing.keys()
        for shard, attempts in list(self._waiting.items()):
            replicas = self._sets[shard]
            stalled = all(attempt.replica.overdue(now) for attempt in attempts.values())
            # If every heartbeat is late, this process is the slow one, and a hedge only adds work.
            stalled = stalled and any(r.ready and not r.overdue(now) for r in replicas.replicas)
            waited = now - max(attempt.sent for attempt in attempts.values())
            slow = (
                len(attempts) == 1 and waited > replicas.hedge_delay and replicas.hedge_budget >= 1
            )
            if now > give_up_at and others_answer:
                self._give_up(shard, "it did not answer in time")
            elif (stalled or (slow and not self._call.niceness)) and self._send(shard):
                replicas.hedge_budget -= not stalled
                self._retries.hedges += 1

    def _give_up(self, shard: int, reason: str) -> None:
        message = self._sets[shard].describe_loss(shard, reason)
        if not self._allow_partial:
            raise Unavailable(message)
        self.missing[shard] = message
        self._stop_waiting(shard)

    def _stop_waiting(self, shard: int) -> None:
        for stream in self._waiting.pop(shard):
            del self._shard_of[stream]
            stream.cancel()
