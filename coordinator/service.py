"""The public gRPC services: thin shells round a Searcher."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from typing import NamedTuple

import grpc

from coordinator.admission import SearchThreads
from coordinator.call import Call
from coordinator.control import ScaleDesk, ScaleRequest
from coordinator.router import Router
from coordinator.searcher import Searcher
from coordinator.sight.observer import Observer
from latefleet import wire
from latefleet.errors import InvalidArgument, LatefleetError
from latefleet.requests import MAX_BATCH_QUERIES, check_queries, check_query, check_scale
from latefleet.results import SearchResult
from latefleet.settings import MAX_K
from latefleet.transport import abort
from latefleet.v1 import admin_pb2, admin_pb2_grpc, retrieval_pb2, retrieval_pb2_grpc

_REQUEST_ID = "x-request-id"
_LONGEST_REQUEST_ID = 128


class _Turn(NamedTuple):
    searcher: Searcher
    call: Call
    results: list[SearchResult]  # the handler adds its own, for the observer


class RetrievalService(retrieval_pb2_grpc.RetrievalServicer):
    def __init__(self, router: Router, threads: SearchThreads, observer: Observer) -> None:
        self._router, self._threads, self._observer = router, threads, observer

    def Search(
        self, request: retrieval_pb2.SearchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchResponse:
        with self._turn("Search", context) as (searcher, call, results):
            query = check_query(wire.decode_query(request))
            settings, maxlen = wire.decode_settings(request), wire.decode_query_maxlen(request)
            results += searcher.run([query], settings, maxlen, call)
        return wire.encode_result(results[0])

    def SearchBatch(
        self, batch: retrieval_pb2.SearchBatchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchBatchResponse:
        with self._turn("SearchBatch", context) as (searcher, call, results):
            _check_size(batch)
            queries = iter(check_queries(map(wire.decode_query, batch.requests)))
            options = [
                (wire.decode_settings(request), wire.decode_query_maxlen(request))
                for request in batch.requests
            ]
            for (settings, maxlen), alike in groupby(options):
                group = list(islice(queries, len(list(alike))))
                results += searcher.run(group, settings, maxlen, call)
        return retrieval_pb2.SearchBatchResponse(responses=map(wire.encode_result, results))

    def Get(
        self, request: retrieval_pb2.GetRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.GetResponse:
        with self._turn("Get", context) as (searcher, call, _):
            documents = searcher.get(request.ids, call)
        return retrieval_pb2.GetResponse(documents=wire.encode_documents(request.ids, documents))

    @contextmanager
    def _turn(self, method: str, context: grpc.ServicerContext) -> Iterator[_Turn]:
        call, metadata = self._threads.begin(context), dict(context.invocation_metadata())
        given = metadata.get(_REQUEST_ID, "")[:_LONGEST_REQUEST_ID]
        is_plain = given and given.isascii() and given.isprintable()
        request_id = given if is_plain else f"{random.getrandbits(64):016x}"
        trailer = (_REQUEST_ID, request_id)
        results: list[SearchResult] = []
        try:
            self._threads.check_time_left(call)
            with self._router.searcher(call) as searcher:
                yield _Turn(searcher, call, results)
        except Exception as error:
            self._observer.ended(method, request_id, metadata, call, (), error)
            bug = LatefleetError(f"the coordinator failed; see request {request_id} in its log")
            abort(context, error if isinstance(error, LatefleetError) else bug, trailer)
        for result in results:
            result.request_id = request_id
        context.set_trailing_metadata((trailer,))
        self._observer.ended(method, request_id, metadata, call, results)


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, router: Router, desk: ScaleDesk) -> None:
        self._router, self._desk = router, desk

    def Status(
        self, request: admin_pb2.StatusRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        return wire.encode_status(self._router.status())

    def Scale(
        self, request: admin_pb2.ScaleRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        try:
            given = {field.name: value for field, value in request.ListFields()}
            asked = [given.get(name) for name in ("shards", "replicas", "wait_seconds")]
            check_scale(*asked)
            self._desk.ask(ScaleRequest(*asked))  # type: ignore[arg-type]
        except LatefleetError as error:
            abort(context, error)
        return wire.encode_status(self._router.status())


def _check_size(batch: retrieval_pb2.SearchBatchRequest) -> None:
    if len(batch.requests) > MAX_BATCH_QUERIES:
        raise InvalidArgument(
            f"the batch has {len(batch.requests):,} queries; send at most {MAX_BATCH_QUERIES}"
        )
    hits = sum(wire.decode_settings(request).k for request in batch.requests)
    if hits > MAX_K:
        raise InvalidArgument(f"the batch asks for {hits:,} hits; split it into {MAX_K:,} or fewer")
