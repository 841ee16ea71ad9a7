"""Shards in other processes, reached over gRPC."""

from collections.abc import Mapping, Sequence

from coordinator.routing.fan_out import FanOut, Retries
from coordinator.routing.replica_set import ReplicaSet
from coordinator.search.budgets import ShardSize
from coordinator.search.call import Call
from coordinator.search.shards import Finalists, ShardSearch
from latefleet import wire
from latefleet.api.filters import Filter
from latefleet.api.results import Detail, ShardResult
from latefleet.api.specs import ALL_FIELDS, FieldSelection, Scope, SearchSpec
from latefleet.api.status import ViewKey
from latefleet.v1 import retrieval_pb2, shard_pb2


class RemoteShards:
    def __init__(
        self, sets: Sequence[ReplicaSet], key: ViewKey, sizes: Sequence[ShardSize], retries: Retries
    ) -> None:
        self.sizes, self._sets, self._retries = sizes, sets, retries
        self._view = shard_pb2.ViewKey(**key._asdict())

    def session(self, call: Call, allow_partial: bool = False) -> "RemoteSession":
        return RemoteSession(FanOut(self._sets, call, allow_partial, self._retries), self._view)


class RemoteSession:
    def __init__(self, fan_out: FanOut, view: shard_pb2.ViewKey) -> None:
        self._fan_out, self._view, self.missing = fan_out, view, fan_out.missing

    def search(
        self,
        searches: Mapping[int, ShardSearch],
        scope: Scope,
        detail: Detail,
        fields: FieldSelection,
        followed: str | None,
    ) -> dict[int, list[ShardResult]]:
        requests = {n: _search_request(own, scope, detail, followed) for n, own in searches.items()}
        return self._results(requests, fields)

    def rescore(
        self, finalists: Mapping[int, Finalists], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, list[ShardResult]]:
        requests = {shard: _rescore_request(own, filter_) for shard, own in finalists.items()}
        return self._results(requests, fields)

    def get(self, ids: Mapping[int, list[str]], fields: FieldSelection) -> dict[int, ShardResult]:
        requests = {shard: _get_request(own) for shard, own in ids.items()}
        return {shard: held for shard, [held] in self._results(requests, fields).items()}

    def _results(
        self, requests: Mapping[int, shard_pb2.ShardRequest], fields: FieldSelection
    ) -> dict[int, list[ShardResult]]:
        for request in requests.values():
            request.view.CopyFrom(self._view)
            if fields != ALL_FIELDS:
                wire.fill_selection(request.selection, fields)
        replies = self._fan_out.run(requests)
        return {shard: wire.decode_shard_results(reply) for shard, reply in replies.items()}


def _search_request(
    search: ShardSearch, scope: Scope, detail: Detail, followed: str | None
) -> shard_pb2.ShardRequest:
    queries, settings = search
    request = shard_pb2.ShardRequest()
    request.search.request.CopyFrom(wire.encode_search(None, SearchSpec(settings, scope)))
    request.search.detail = detail
    if followed is not None:
        request.search.followed = followed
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
