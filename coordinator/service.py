"""The public gRPC services: thin shells round a Searcher."""

from collections.abc import Callable
from itertools import groupby, islice

import grpc

from coordinator.searcher import Searcher
from latefleet import wire
from latefleet.errors import InvalidArgument, LatefleetError
from latefleet.requests import MAX_BATCH_QUERIES, check_queries, check_query
from latefleet.settings import MAX_K
from latefleet.transport import abort
from latefleet.v1 import admin_pb2, admin_pb2_grpc, retrieval_pb2, retrieval_pb2_grpc


class RetrievalService(retrieval_pb2_grpc.RetrievalServicer):
    def __init__(self, searcher: Searcher, arrived: Callable[[], float]) -> None:
        """`arrived` gives the `perf_counter` at which this thread's request was queued."""
        self._searcher = searcher
        self._arrived = arrived

    def Search(
        self, request: retrieval_pb2.SearchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchResponse:
        try:
            query = check_query(wire.decode_query(request))
            settings, maxlen = wire.decode_settings(request), wire.decode_query_maxlen(request)
            (result,) = self._searcher.run([query], settings, maxlen, self._arrived())
        except LatefleetError as error:
            abort(context, error)
        return wire.encode_result(result)

    def SearchBatch(
        self, batch: retrieval_pb2.SearchBatchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchBatchResponse:
        reply = retrieval_pb2.SearchBatchResponse()
        try:
            _check_size(batch)
            queries = iter(check_queries(map(wire.decode_query, batch.requests)))
            options = [
                (wire.decode_settings(request), wire.decode_query_maxlen(request))
                for request in batch.requests
            ]
            for (settings, maxlen), alike in groupby(options):
                group = list(islice(queries, len(list(alike))))
                results = self._searcher.run(group, settings, maxlen, self._arrived())
                reply.responses.extend(map(wire.encode_result, results))
        except LatefleetError as error:
            abort(context, error)
        return reply

    def Get(
        self, request: retrieval_pb2.GetRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.GetResponse:
        try:
            documents = self._searcher.get(request.ids)
        except LatefleetError as error:
            abort(context, error)
        return retrieval_pb2.GetResponse(documents=wire.encode_documents(request.ids, documents))


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher

    def Status(
        self, request: admin_pb2.StatusRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        return wire.encode_status(self._searcher.status())


def _check_size(batch: retrieval_pb2.SearchBatchRequest) -> None:
    if len(batch.requests) > MAX_BATCH_QUERIES:
        raise InvalidArgument(
            f"the batch has {len(batch.requests):,} queries; send at most {MAX_BATCH_QUERIES}"
        )
    hits = sum(wire.decode_settings(request).k for request in batch.requests)
    if hits > MAX_K:
        raise InvalidArgument(f"the batch asks for {hits:,} hits; split it into {MAX_K:,} or fewer")
