"""The gRPC service through which coordinators search a shard and check its health."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import islice

import grpc
import numpy as np

from latefleet import wire
from latefleet.api.errors import LatefleetError
from latefleet.api.filters import parse_scoped
from latefleet.api.shard_results import Detail
from latefleet.api.specs import ALL_FIELDS, Scope
from latefleet.api.status import ViewKey
from latefleet.v1 import admin_pb2, shard_pb2, shard_pb2_grpc
from latefleet.wire.transport import abort, bind_server
from shard_worker import cancellation
from shard_worker.cache import ShardCache, report
from shard_worker.cascade import DeviceLost
from shard_worker.rpc.priority import in_background
from shard_worker.rpc.secret import RequireSecret, Secret
from shard_worker.shard import Shard

# An open stream holds a thread, and a heartbeat must never wait for one. They start on demand,
# and coordinators bound how many streams they open.
_THREADS = 4096


class CannotCatchUp(Exception):
    """This replica cannot load the requested generation."""


def serve_shard(cache: ShardCache, host: str, secret: Secret) -> tuple[grpc.Server, str]:
    """A started server on a free port of `host`, and its address."""
    threads = ThreadPoolExecutor(_THREADS, "shard")
    guard, tls = RequireSecret(secret), secret.server_credentials()
    server, address = bind_server(host, 0, threads, guard, tls, max_request_bytes=-1)
    shard_pb2_grpc.add_ShardServicer_to_server(ShardService(cache), server)
    server.start()
    return server, address


class ShardService(shard_pb2_grpc.ShardServicer):
    def __init__(self, cache: ShardCache) -> None:
        self._cache = cache

    def Exchange(
        self, requests: Iterator[shard_pb2.ShardRequest], context: grpc.ServicerContext
    ) -> Iterator[shard_pb2.ShardReply]:
        flag = cancellation.renew()
        context.add_callback(lambda: flag.fill(1))
        kept: list[np.ndarray] = []
        try:
            for request in requests:
                if request.kept_queries:
                    queries = [kept[n] for n in request.kept_queries]
                else:
                    queries = wire.decode_matrices(request.queries)
                    kept = queries if request.keep_queries else []
                yield self._answer(request, queries)
        except DeviceLost:
            logging.getLogger(__name__).exception(
                "shard %d ends, to be replaced", self._cache.number
            )
            os._exit(1)
        except CannotCatchUp as error:  # plain UNAVAILABLE makes the caller try another replica
            context.abort(grpc.StatusCode.UNAVAILABLE, f"{error!s:.600}")
        except LatefleetError as error:
            abort(context, error)

    def Heartbeat(
        self, request: shard_pb2.HeartbeatRequest, context: grpc.ServicerContext
    ) -> shard_pb2.HeartbeatResponse:
        bases, fault = self._cache.prepare(map(_view_key, request.views))
        status = admin_pb2.ShardStatus(**asdict(report(self._cache)))
        return shard_pb2.HeartbeatResponse(status=status, bases=bases, fault=fault)

    def _answer(
        self, request: shard_pb2.ShardRequest, queries: list[np.ndarray]
    ) -> shard_pb2.ShardReply:
        try:
            shard = self._cache.get(_view_key(request.view))
        except LatefleetError as error:
            raise CannotCatchUp(str(error)) from None
        if request.niceness:
            return in_background(partial(reply_to, shard, request, queries), request.niceness)
        return reply_to(shard, request, queries)


def reply_to(
    shard: Shard, request: shard_pb2.ShardRequest, queries: list[np.ndarray]
) -> shard_pb2.ShardReply:
    has_selection = request.HasField("selection")
    selection = wire.decode_selection(request.selection) if has_selection else ALL_FIELDS
    filter_ = parse_scoped(request.filter_json) if request.filter_json else None
    if request.HasField("search"):
        search = request.search
        spec = wire.decode_spec(search.request)
        traced_id = search.traced_id if search.HasField("traced_id") else None
        scope = Scope(filter_, spec.scope.ids) if filter_ else spec.scope
        how = spec.settings, scope, Detail(search.detail), selection, traced_id
        results = shard.search_batch(queries, *how)
    elif request.HasField("rescore"):
        rescore = request.rescore
        ids = iter(rescore.ids[:])
        finalists = [
            (q, list(islice(ids, n))) for q, n in zip(queries, rescore.counts, strict=True)
        ]
        results = shard.rescore(finalists, selection, filter_)
    elif request.HasField("scan"):
        results = shard.scan(Scope(filter_), request.scan.after, request.scan.limit, selection)
    elif request.HasField("count"):
        return shard_pb2.ShardReply(count=shard.count(Scope(filter_)))
    else:
        results = shard.get(request.get.values, selection, filter_)
    return wire.encode_shard_results(results)


def _view_key(message: shard_pb2.ViewKey) -> ViewKey:
    return ViewKey(message.base, message.generation, message.checksum)
