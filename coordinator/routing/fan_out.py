"""One round of requests to shards, carried past slow and failed replicas."""

from collections.abc import Mapping, Sequence
from math import inf
from queue import Empty
from time import perf_counter
from typing import NamedTuple

import grpc

from coordinator.routing.connection import Stream
from coordinator.routing.replica import Replica
from coordinator.routing.replica_set import ReplicaSet
from coordinator.search.call import Call
from latefleet.api.errors import LatefleetError, Unavailable
from latefleet.v1 import shard_pb2
from latefleet.wire.transport import own_error

_CHECK_SECONDS = 0.02
_SHARE_OF_DEADLINE = 0.7  # that a partial search waits for a shard, leaving time for the fetch


class _Attempt(NamedTuple):
    replica: Replica
    sent: float


class Exchange:
    def __init__(
        self, sets: Sequence[ReplicaSet], requests: Mapping[int, shard_pb2.ShardRequest], call: Call
    ) -> None:
        self._sets, self._requests, self._call = sets, requests, call
        self._replies: dict[int, shard_pb2.ShardReply] = {}
        self._tried: dict[int, list[Replica]] = {shard: [] for shard in requests}
        self._waiting: dict[int, dict[Stream, _Attempt]] = {shard: {} for shard in requests}
        self._shard_of: dict[Stream, int] = {}

    def run(self) -> dict[int, shard_pb2.ShardReply]:
        """Every shard's reply, but for those added to `call.missing`."""
        call, started = self._call, perf_counter()
        give_up_at = inf
        if call.allow_partial:
            give_up_at = started + _SHARE_OF_DEADLINE * (call.deadline - started)
        watchful = give_up_at < inf or any(len(self._sets[n].replicas) > 1 for n in self._requests)
        try:
            call.check_cancelled()
            for shard in self._requests:
                if not self._send(shard):
                    self._give_up(shard, "no replica is ready")
            while self._waiting:
                try:
                    stream, reply = call.inbox.get(timeout=_CHECK_SECONDS if watchful else None)
                except Empty:
                    self._chase(give_up_at)
                    continue
                call.check_cancelled()
                if stream in self._shard_of:
                    self._fail_over(stream) if reply is None else self._accept(stream, reply)
        finally:
            for stream in self._shard_of:
                stream.cancel()
        return self._replies

    def _send(self, shard: int) -> bool:
        """To the best replica that has not been tried, if there is one."""
        while replica := self._sets[shard].choose(self._tried[shard]):
            self._tried[shard].append(replica)
            if stream := replica.send(self._requests[shard], self._call.inbox):
                self._waiting[shard][stream] = _Attempt(replica, perf_counter())
                self._shard_of[stream] = shard
                return True
        return False

    def _accept(self, stream: Stream, reply: shard_pb2.ShardReply) -> None:
        shard = self._shard_of.pop(stream)
        stream.release()
        sent = self._waiting[shard].pop(stream).sent
        overtaken = [each.replica for each in self._waiting[shard].values() if each.sent < sent]
        for replica in overtaken:
            replica.avoid()
        if not self._call.niceness:  # the time of heavy work says nothing of other searches'
            self._sets[shard].note_reply(perf_counter() - sent, bool(overtaken))
        self._replies[shard] = reply
        self._call.heard.add(shard)
        self._stop_waiting(shard)

    def _fail_over(self, stream: Stream) -> None:
        shard, rpc = self._shard_of.pop(stream), stream.rpc
        stream.cancel()
        if rpc.code() == grpc.StatusCode.UNKNOWN:  # an exception in its handler
            raise LatefleetError(f"shard {shard} failed: {rpc.details()}")
        if error := own_error(rpc):
            raise error
        self._waiting[shard].pop(stream).replica.avoid()
        if self._waiting[shard]:
            return
        if self._send(shard):
            self._call.failovers += 1
        else:
            self._give_up(shard, rpc.details())

    def _chase(self, give_up_at: float) -> None:
        now = perf_counter()
        # If no other has answered, it is the search that is slow, and nothing could be given.
        others_answer = self._call.heard - self._waiting.keys() - self._call.missing.keys()
        for shard, attempts in list(self._waiting.items()):
            replicas = self._sets[shard]
            stalled = all(attempt.replica.overdue(now) for attempt in attempts.values())
            waited = now - max(attempt.sent for attempt in attempts.values())
            slow = len(attempts) == 1 and waited > replicas.patience and replicas.credit >= 1
            if now > give_up_at and others_answer:
                self._give_up(shard, "it did not answer in time")
            elif (stalled or (slow and not self._call.niceness)) and self._send(shard):
                replicas.credit -= not stalled
                self._call.hedges += 1

    def _give_up(self, shard: int, reason: str) -> None:
        message = self._sets[shard].describe_loss(shard, reason)
        if not self._call.allow_partial:
            raise Unavailable(message)
        self._call.missing[shard] = message
        self._stop_waiting(shard)

    def _stop_waiting(self, shard: int) -> None:
        for stream in self._waiting.pop(shard):
            del self._shard_of[stream]
            stream.cancel()
