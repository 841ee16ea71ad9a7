"""Shards in other processes, reached over gRPC."""

from collections.abc import Mapping, Sequence

from coordinator.call import Call
from coordinator.exchange import Exchange
from coordinator.replica_set import ReplicaSet
from coordinator.shards import Ask, Finalists
from coordinator.shares import ShardSize
from latefleet import wire
from latefleet.results import Detail, Document, ShardResult
from latefleet.specs import Scope, SearchSpec
from latefleet.status import ViewKey
from latefleet.v1 import retrieval_pb2, shard_pb2


class RemoteShards:
    def __init__(
        self, sets: Sequence[ReplicaSet], key: ViewKey, sizes: Sequence[ShardSize]
    ) -> None:
        self.sizes, self._sets = sizes, sets
        self._view = shard_pb2.ViewKey(**key._asdict())

    def search(
        self, asks: Mapping[int, Ask], scope: Scope, detail: Detail, call: Call
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _search_request(ask, scope, detail, call) for shard, ask in asks.items()}
        return self._results(requests, call)

    def rescore(
        self, finalists: Mapping[int, Finalists], call: Call
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _rescore_request(asked) for shard, asked in finalists.items()}
        return self._results(requests, call)

    def get(
        self, ids: Mapping[int, list[str]], call: Call, vectors: bool = False
    ) -> dict[int, list[Document | None]]:
        replies = self.exchange({n: _get_request(each, vectors) for n, each in ids.items()}, call)
        return {shard: wire.decode_documents(reply.documents) for shard, reply in replies.items()}

    def exchange(
        self, requests: Mapping[int, shard_pb2.ShardRequest], call: Call
    ) -> dict[int, shard_pb2.ShardReply]:
        for request in requests.values():
            request.view.CopyFrom(self._view)
        return Exchange(self._sets, requests, call).run()

    def _results(
        self, requests: Mapping[int, shard_pb2.ShardRequest], call: Call
    ) -> dict[int, list[ShardResult]]:
        replies = self.exchange(requests, call)
        return {shard: wire.decode_shard_results(reply) for shard, reply in replies.items()}


def _search_request(ask: Ask, scope: Scope, detail: Detail, call: Call) -> shard_pb2.ShardRequest:
    queries, settings = ask
    request = shard_pb2.ShardRequest()
    request.search.request.CopyFrom(wire.encode_search(None, SearchSpec(settings, scope)))
    request.search.detail, request.search.background = detail, call.background
    if call.followed is not None:
        request.search.followed = call.followed
    for query in queries:
        wire.fill_vectors(request.search.queries.add(), query)
    return request


def _rescore_request(finalists: Finalists) -> shard_pb2.ShardRequest:
    request = shard_pb2.ShardRequest()
    for query, ids in finalists:
        wire.fill_vectors(request.rescore.finalists.add(ids=ids).vectors, query)
    return request


def _get_request(ids: list[str], vectors: bool) -> shard_pb2.ShardRequest:
    return shard_pb2.ShardRequest(get=retrieval_pb2.GetRequest(ids=ids, vectors=vectors))
