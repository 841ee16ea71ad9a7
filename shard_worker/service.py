"""A shard's internal gRPC port."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from latefleet import wire
from latefleet.errors import LatefleetError
from latefleet.results import Detail
from latefleet.transport import abort, bind_server
from latefleet.v1 import admin_pb2, shard_pb2, shard_pb2_grpc
from shard_worker import cancellation
from shard_worker.cascade import DeviceLost
from shard_worker.report import report
from shard_worker.secret import RequireSecret, Secret
from shard_worker.shard import Shard

# An open stream holds a thread, and a heartbeat must never wait for one. They start on demand,
# and coordinators bound how many streams they open.
_THREADS = 4096


def serve_shard(
    shard: Shard, number: int, generation: int, host: str, secret: Secret
) -> tuple[grpc.Server, str]:
    """A started server on a free port of `host`, and its address."""
    threads = ThreadPoolExecutor(_THREADS, "shard")
    guard, tls = RequireSecret(secret), secret.server_credentials()
    server, address = bind_server(host, 0, threads, guard, tls, max_request_bytes=-1)
    shard_pb2_grpc.add_ShardServicer_to_server(ShardService(shard, number, generation), server)
    server.start()
    return server, address


class ShardService(shard_pb2_grpc.ShardServicer):
    def __init__(self, shard: Shard, number: int, generation: int) -> None:
        self._shard = shard
        self._number = number
        self._generation = generation

    def Exchange(
        self, requests: Iterator[shard_pb2.ShardRequest], context: grpc.ServicerContext
    ) -> Iterator[shard_pb2.ShardReply]:
        flag = cancellation.renew()
        context.add_callback(lambda: flag.fill(1))
        try:
            for request in requests:
                yield self._answer(request)
        except DeviceLost:
            logging.getLogger(__name__).exception("shard %d ends, to be replaced", self._number)
            os._exit(1)
        except LatefleetError as error:
            abort(context, error)

    def Status(
        self, request: admin_pb2.StatusRequest, context: grpc.ServicerContext
    ) -> admin_pb2.ShardStatus:
        return wire.encode_shard_status(report(self._shard, self._number, self._generation))

    def _answer(self, request: shard_pb2.ShardRequest) -> shard_pb2.ShardReply:
        shard = self._shard
        if request.HasField("search"):
            searches = request.search.requests
            queries = [wire.decode_vectors(search.vectors) for search in searches]
            settings, detail = wire.decode_settings(searches[0]), Detail(request.search.detail)
            return wire.encode_shard_results(shard.search_batch(queries, settings, None, detail))
        if request.HasField("rescore"):
            return wire.encode_shard_results(
                shard.rescore(wire.decode_vectors(each.vectors), each.ids)
                for each in request.rescore.finalists
            )
        ids = request.get.ids[:]
        return shard_pb2.ShardReply(documents=wire.encode_documents(ids, shard.get(ids)))
