"""Shards in other processes, reached over gRPC."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from coordinator.connection import Stream
from coordinator.replica import Locate, Replica
from coordinator.shards import Ask, Finalists, Rescored
from coordinator.shares import ShardSize
from latefleet import wire
from latefleet.results import Document, ShardResult
from latefleet.status import ShardStatus
from latefleet.v1 import retrieval_pb2, shard_pb2

Work = TypeVar("Work")


class RemoteShards:
    def __init__(
        self, locators: Sequence[Locate], secret: str, on_change: Callable[[], None]
    ) -> None:
        """Waits until every shard answers. `on_change` hears of each loss and recovery."""
        self._replicas: list[Replica] = []
        try:
            for locate in locators:
                self._replicas.append(Replica(locate, secret, on_change))
        except BaseException:
            self.close()
            raise
        self.sizes: Sequence[ShardSize] = [
            ShardSize(status.documents, status.vectors) for status in self.status()
        ]

    def search(self, asks: Mapping[int, Ask], shortlist: bool) -> dict[int, list[ShardResult]]:
        replies = self._exchange(asks, partial(_search_request, shortlist=shortlist))
        return {shard: wire.decode_shard_results(reply) for shard, reply in replies.items()}

    def rescore(self, finalists: Mapping[int, Finalists]) -> dict[int, Rescored]:
        return {
            shard: (wire.decode_shard_results(reply), wire.decode_documents(reply.documents))
            for shard, reply in self._exchange(finalists, _rescore_request).items()
        }

    def get(self, ids: Mapping[int, list[str]]) -> dict[int, list[Document | None]]:
        replies = self._exchange(ids, _get_request)
        return {shard: wire.decode_documents(reply.documents) for shard, reply in replies.items()}

    def status(self) -> tuple[ShardStatus, ...]:
        return tuple(replica.status for replica in self._replicas)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def _exchange(
        self, work: Mapping[int, Work], encode: Callable[[Work], shard_pb2.ShardRequest]
    ) -> dict[int, shard_pb2.ShardReply]:
        """Sends every request before it waits for any reply, so that the shards work at once."""
        waiting: dict[int, Stream] = {}
        try:
            for shard, item in work.items():
                waiting[shard] = self._replicas[shard].send(encode(item))
            return {shard: self._replicas[shard].receive(waiting.pop(shard)) for shard in work}
        finally:
            for stream in waiting.values():
                stream.cancel()


def _search_request(ask: Ask, shortlist: bool) -> shard_pb2.ShardRequest:
    queries, settings = ask
    request = shard_pb2.ShardRequest()
    request.search.requests.extend(wire.encode_search(query, settings) for query in queries)
    request.search.shortlist = shortlist
    return request


def _rescore_request(finalists: Finalists) -> shard_pb2.ShardRequest:
    request = shard_pb2.ShardRequest()
    for query, ids in finalists:
        wire.fill_vectors(request.rescore.finalists.add(ids=ids).vectors, query)
    return request


def _get_request(ids: list[str]) -> shard_pb2.ShardRequest:
    return shard_pb2.ShardRequest(get=retrieval_pb2.GetRequest(ids=ids))
