"""Shards in other processes, reached over gRPC."""

from collections.abc import Mapping, Sequence

from coordinator.routing.fan_out import Exchange
from coordinator.routing.replica_set import ReplicaSet
from coordinator.search.budgets import ShardSize
from coordinator.search.call import Call
from coordinator.search.shards import Ask, Finalists
from latefleet import wire
from latefleet.api.filters import Filter
from latefleet.api.results import Detail, ShardResult
from latefleet.api.specs import ALL_FIELDS, FieldSelection, Scope, SearchSpec
from latefleet.api.status import ViewKey
from latefleet.v1 import retrieval_pb2, shard_pb2


class RemoteShards:
    def __init__(
        self, sets: Sequence[ReplicaSet], key: ViewKey, sizes: Sequence[ShardSize]
    ) -> None:
        self.sizes, self._sets = sizes, sets
        self._view = shard_pb2.ViewKey(**key._asdict())

    def search(
        self,
        asks: Mapping[int, Ask],
        scope: Scope,
        detail: Detail,
        reading: FieldSelection,
        call: Call,
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _search_request(ask, scope, detail, call) for shard, ask in asks.items()}
        return self._results(requests, reading, call)

    def rescore(
        self,
        asks: Mapping[int, Finalists],
        filter_: Filter | None,
        reading: FieldSelection,
        call: Call,
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _rescore_request(asked, filter_) for shard, asked in asks.items()}
        return self._results(requests, reading, call)

    def get(
        self, ids: Mapping[int, list[str]], reading: FieldSelection, call: Call
    ) -> dict[int, ShardResult]:
        requests = {shard: _get_request(wanted) for shard, wanted in ids.items()}
        return {shard: held for shard, [held] in self._results(requests, reading, call).items()}

    def _results(
        self, requests: Mapping[int, shard_pb2.ShardRequest], reading: FieldSelection, call: Call
    ) -> dict[int, list[ShardResult]]:
        for request in requests.values():
            request.view.CopyFrom(self._view)
            request.niceness = call.niceness
            if reading != ALL_FIELDS:
                wire.fill_reading(request.reading, reading)
        replies = Exchange(self._sets, requests, call).run()
        return {shard: wire.decode_shard_results(reply) for shard, reply in replies.items()}


def _search_request(ask: Ask, scope: Scope, detail: Detail, call: Call) -> shard_pb2.ShardRequest:
    queries, settings = ask
    request = shard_pb2.ShardRequest()
    request.search.request.CopyFrom(wire.encode_search(None, SearchSpec(settings, scope)))
    request.search.detail = detail
    if call.followed is not None:
        request.search.followed = call.followed
    for query in queries:
        wire.fill_vectors(request.search.queries.add(), query)
    return request


def _rescore_request(finalists: Finalists, filter_: Filter | None) -> shard_pb2.ShardRequest:
    request = shard_pb2.ShardRequest()
    request.rescore.filter_json = filter_.json if filter_ else ""
    for query, ids in finalists:
        wire.fill_vectors(request.rescore.finalists.add(ids=ids).vectors, query)
    return request


def _get_request(ids: list[str]) -> shard_pb2.ShardRequest:
    return shard_pb2.ShardRequest(get=retrieval_pb2.Strings(values=ids))
