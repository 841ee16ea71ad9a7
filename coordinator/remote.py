"""Shards in other processes, reached over gRPC."""

from collections.abc import Mapping, Sequence

from coordinator.call import Call
from coordinator.exchange import Exchange
from coordinator.replica import Replica
from coordinator.replica_set import ReplicaSet
from coordinator.shards import Ask, Finalists
from coordinator.shares import ShardSize
from latefleet import wire
from latefleet.results import Detail, Document, ShardResult
from latefleet.status import ShardStatus
from latefleet.v1 import retrieval_pb2, shard_pb2


class RemoteShards:
    def __init__(self, sizes: Sequence[ShardSize], replicas: Sequence[Sequence[Replica]]) -> None:
        self.sizes = sizes
        self.sets = [ReplicaSet() for _ in sizes]
        self.assign(replicas)

    def assign(self, replicas: Sequence[Sequence[Replica]]) -> None:
        for replica_set, members in zip(self.sets, replicas, strict=True):
            replica_set.replicas = tuple(members)

    def search(
        self, asks: Mapping[int, Ask], detail: Detail, call: Call
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _search_request(ask, detail) for shard, ask in asks.items()}
        return self._results(requests, call)

    def rescore(
        self, finalists: Mapping[int, Finalists], call: Call
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _rescore_request(asked) for shard, asked in finalists.items()}
        return self._results(requests, call)

    def get(self, ids: Mapping[int, list[str]], call: Call) -> dict[int, list[Document | None]]:
        requests = {shard: _get_request(wanted) for shard, wanted in ids.items()}
        replies = Exchange(self.sets, requests, call).run()
        return {shard: wire.decode_documents(reply.documents) for shard, reply in replies.items()}

    def status(self) -> tuple[ShardStatus, ...]:
        return tuple(replica.status for each in self.sets for replica in each.replicas)

    def _results(
        self, requests: Mapping[int, shard_pb2.ShardRequest], call: Call
    ) -> dict[int, list[ShardResult]]:
        replies = Exchange(self.sets, requests, call).run()
        return {shard: wire.decode_shard_results(reply) for shard, reply in replies.items()}


def _search_request(ask: Ask, detail: Detail) -> shard_pb2.ShardRequest:
    queries, settings = ask
    request = shard_pb2.ShardRequest()
    request.search.requests.extend(wire.encode_search(query, settings) for query in queries)
    request.search.detail = detail
    return request


def _rescore_request(finalists: Finalists) -> shard_pb2.ShardRequest:
    request = shard_pb2.ShardRequest()
    for query, ids in finalists:
        wire.fill_vectors(request.rescore.finalists.add(ids=ids).vectors, query)
    return request


def _get_request(ids: list[str]) -> shard_pb2.ShardRequest:
    return shard_pb2.ShardRequest(get=retrieval_pb2.GetRequest(ids=ids))
