"""Shards in other processes, reached over gRPC."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from coordinator.routing.fan_out import FanOut, Retries, ShardCall
from coordinator.routing.replica_set import ReplicaSet
from coordinator.search.budgets import ShardSize
from coordinator.search.call import Call
from coordinator.search.shards import Finalists, ShardSearch
from coordinator.search.view import IndexView
from latefleet import wire
from latefleet.api.filters import Filter
from latefleet.api.shard_results import Detail, ShardResults
from latefleet.api.specs import ALL_FIELDS, FieldSelection, Scope, SearchSpec
from latefleet.api.status import ViewKey
from latefleet.v1 import retrieval_pb2, shard_pb2

_MOST_KEPT_BYTES = 2**22  # of queries, for each stream of a shard


class RemoteShards:
    def __init__(
        self, sets: Sequence[ReplicaSet], key: ViewKey, sizes: Sequence[ShardSize], retries: Retries
    ) -> None:
        self.sizes, self._sets, self._retries = sizes, sets, retries
        self._view = shard_pb2.ViewKey(**key._asdict())

    def showing(self, view: IndexView) -> "RemoteShards":
        """The same replicas, asked for another view."""
        return RemoteShards(self._sets, view.key, view.sizes(len(self._sets)), self._retries)

    def session(self, call: Call, allow_partial: bool = False) -> "RemoteSession":
        fan_out = FanOut(self._sets, call, allow_partial, self._retries)
        return RemoteSession(fan_out, self._view, call)


class RemoteSession:
    def __init__(self, fan_out: FanOut, view: shard_pb2.ViewKey, call: Call) -> None:
        self._fan_out, self._view, self._call, self.missing = fan_out, view, call, fan_out.missing
        # By `id`, the place of each query that shards were to keep. The first search settles it,
        # since only that sends all of the queries to every shard.
        self._kept: dict[int, int] | None = None

    def search(
        self,
        searches: Mapping[int, ShardSearch],
        scope: Scope,
        detail: Detail,
        fields: FieldSelection,
        traced_id: str | None,
    ) -> dict[int, ShardResults]:
        requests: dict[int, ShardCall] = {}
        last: ShardSearch | None = None
        for shard, search in searches.items():
            queries, settings = search
            # Shards of like size are sent the same bytes, which are made once.
            if last is None or queries is not last[0] or settings != last[1]:
                request, last = self._request(scope.filter, fields), search
                request.search.request.CopyFrom(
                    wire.encode_search(None, SearchSpec(settings, Scope(ids=scope.ids)))
                )
                request.search.detail = detail
                if traced_id is not None:
                    request.search.traced_id = traced_id
                made = self._with_queries(request, queries)
            requests[shard] = made
        if self._kept is None and last:
            self._kept = {id(query): n for n, query in enumerate(last[0])} if made.keeps else {}
        return self._send(requests)

    def rescore(
        self, finalists: Mapping[int, Finalists], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        requests = {}
        for shard, own in finalists.items():
            request = self._request(filter_, fields)
            request.rescore.ids.extend([id_ for _, ids in own for id_ in ids])
            request.rescore.counts.extend([len(ids) for _, ids in own])
            requests[shard] = self._with_queries(request, [query for query, _ in own])
        return self._send(requests)

    def get(
        self, ids: Mapping[int, list[str]], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        requests = {}
        for shard, own in ids.items():
            request = self._request(filter_, fields)
            request.get.CopyFrom(retrieval_pb2.Strings(values=own))
            requests[shard] = ShardCall(request.SerializeToString)
        return self._send(requests)

    def scan(
        self, limits: Mapping[int, int], after: str, filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        requests = {}
        for shard, limit in limits.items():
            request = self._request(filter_, fields)
            request.scan.after, request.scan.limit = after, limit
            requests[shard] = ShardCall(request.SerializeToString)
        return self._send(requests)

    def count(self, shards: Iterable[int], filter_: Filter | None) -> dict[int, int]:
        request = self._request(filter_, ALL_FIELDS)
        request.count = True
        replies = self._fan_out.run({n: ShardCall(request.SerializeToString) for n in shards})
        return {shard: reply.count for shard, reply in replies.items()}

    def _with_queries(
        self, request: shard_pb2.ShardRequest, queries: list[np.ndarray]
    ) -> ShardCall:
        """The first search sends its queries to be kept, and later rounds refer to them."""

        def whole() -> bytes:
            request.ClearField("kept_queries")
            wire.fill_matrices(request.queries, queries)
            return request.SerializeToString()

        if self._kept:
            request.kept_queries.extend([self._kept[id(query)] for query in queries])
            return ShardCall(whole, request.SerializeToString())
        request.keep_queries = self._kept is None and _are_small(queries)
        content = whole()
        return ShardCall(lambda: content, keeps=request.keep_queries)

    def _request(self, filter_: Filter | None, fields: FieldSelection) -> shard_pb2.ShardRequest:
        request = shard_pb2.ShardRequest(view=self._view, niceness=self._call.niceness)
        if filter_ is not None:
            request.filter_json = filter_.json
        if fields != ALL_FIELDS:
            wire.fill_selection(request.selection, fields)
        return request

    def _send(self, requests: Mapping[int, ShardCall]) -> dict[int, ShardResults]:
        replies = self._fan_out.run(requests)
        return {shard: wire.decode_shard_results(reply) for shard, reply in replies.items()}


def _are_small(queries: list[np.ndarray]) -> bool:
    return sum([query.nbytes for query in queries]) <= _MOST_KEPT_BYTES
