"""The public gRPC services: thin shells round a Snapshot, and round Changes."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from itertools import groupby, islice
from typing import NamedTuple

import grpc

from coordinator.admission import SearchThreads
from coordinator.call import Call
from coordinator.changes import Changes
from coordinator.control import ScaleDesk, ScaleRequest
from coordinator.follower import Follower
from coordinator.insight.audit import Auditor
from coordinator.insight.why import why
from coordinator.router import Router
from coordinator.sight.observer import Observer
from coordinator.snapshot import Snapshot
from latefleet import wire
from latefleet.errors import InvalidArgument, LatefleetError
from latefleet.requests import (
    MAX_BATCH_QUERIES,
    CheckedQuery,
    SearchSpec,
    check_explained,
    check_queries,
    check_query,
    check_scale,
)
from latefleet.results import SearchResult
from latefleet.settings import MAX_K
from latefleet.transport import abort
from latefleet.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    indexing_pb2,
    indexing_pb2_grpc,
    retrieval_pb2,
    retrieval_pb2_grpc,
)

_REQUEST_ID = "x-request-id"
_LONGEST_REQUEST_ID = 128


class _Turn(NamedTuple):
    call: Call
    results: list[SearchResult]  # the handler adds its own, for the observer


class _Observed:
    """A service whose calls have a place among `threads`, an id, and a line in the log."""

    def __init__(self, threads: SearchThreads, observer: Observer) -> None:
        self._threads, self._observer = threads, observer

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
            yield _Turn(call, results)
        except Exception as error:
            self._observer.ended(method, request_id, metadata, call, (), error)
            bug = LatefleetError(f"the coordinator failed; see request {request_id} in its log")
            abort(context, error if isinstance(error, LatefleetError) else bug, trailer)
        for result in results:
            result.request_id = request_id
        context.set_trailing_metadata((trailer,))
        self._observer.ended(method, request_id, metadata, call, results)


class RetrievalService(_Observed, retrieval_pb2_grpc.RetrievalServicer):
    def __init__(
        self,
        router: Router,
        follower: Follower,
        threads: SearchThreads,
        observer: Observer,
        auditor: Auditor | None,
    ) -> None:
        super().__init__(threads, observer)
        self._router, self._follower, self._auditor = router, follower, auditor

    def Search(
        self, request: retrieval_pb2.SearchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchResponse:
        with self._turn("Search", context) as (call, results):
            query, spec = check_query(wire.decode_query(request)), wire.decode_spec(request)
            with self._snapshot(spec.min_generation, call) as snapshot:
                results += self._search(snapshot, [query], spec, call)
        return wire.encode_result(results[0])

    def SearchBatch(
        self, batch: retrieval_pb2.SearchBatchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchBatchResponse:
        with self._turn("SearchBatch", context) as (call, results):
            specs = _checked_specs(batch)
            queries = iter(check_queries(map(wire.decode_query, batch.requests)))
            least = max((spec.min_generation for spec in specs), default=0)
            with self._snapshot(least, call) as snapshot:
                for _, members in groupby(specs, _sameness):
                    alike = list(members)
                    results += self._search(
                        snapshot, list(islice(queries, len(alike))), alike[0], call
                    )
        return retrieval_pb2.SearchBatchResponse(responses=map(wire.encode_result, results))

    def Rerank(
        self, request: retrieval_pb2.RerankRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchResponse:
        with self._turn("Rerank", context) as (call, results):
            query, spec = check_query(wire.decode_query(request)), wire.decode_spec(request)
            given = wire.decode_candidates(request)
            with self._snapshot(spec.min_generation, call) as snapshot:
                results.append(snapshot.rerank(query, given, spec, call))
        return wire.encode_result(results[0])

    def Get(
        self, request: retrieval_pb2.GetRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.GetResponse:
        with (
            self._turn("Get", context) as (call, _),
            self._snapshot(request.min_generation, call) as snapshot,
        ):
            documents = snapshot.get(request.ids, request.vectors, call)
        return retrieval_pb2.GetResponse(documents=wire.encode_documents(request.ids, documents))

    def Encode(
        self, request: retrieval_pb2.EncodeRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.EncodeResponse:
        response = retrieval_pb2.EncodeResponse()
        with self._turn("Encode", context):
            _check_batch(len(request.queries))
            maxlen = request.query_maxlen if request.HasField("query_maxlen") else None
            for vectors in self._router.view.encoding.encode(
                check_queries(request.queries), maxlen
            ):
                wire.fill_vectors(response.vectors.add(), vectors)
        return response

    def Why(
        self, request: retrieval_pb2.WhyRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.Verdict:
        with self._turn("Why", context) as (call, _):
            query = check_query(wire.decode_query(request.search))
            spec = wire.decode_spec(request.search)
            with self._snapshot(spec.min_generation, call) as snapshot:
                verdict = why(snapshot, query, request.id, spec, call)
        return wire.encode_verdict(verdict)

    def _search(
        self, snapshot: Snapshot, queries: list[CheckedQuery], spec: SearchSpec, call: Call
    ) -> list[SearchResult]:
        results = snapshot.search(queries, spec, call)
        if self._auditor:
            self._auditor.offer(queries, spec)
        return results

    def _snapshot(self, least: int, call: Call) -> AbstractContextManager[Snapshot]:
        self._follower.reach(least, call)
        return self._router.snapshot(call)


class IndexingService(_Observed, indexing_pb2_grpc.IndexingServicer):
    def __init__(self, changes: Changes, threads: SearchThreads, observer: Observer) -> None:
        super().__init__(threads, observer)
        self._changes = changes

    def Upsert(
        self, request: indexing_pb2.UpsertRequest, context: grpc.ServicerContext
    ) -> indexing_pb2.WriteResponse:
        with self._turn("Upsert", context) as (call, _):
            result = self._changes.upsert(wire.decode_upsert(request), call)
        return indexing_pb2.WriteResponse(**asdict(result))

    def Delete(
        self, request: indexing_pb2.DeleteRequest, context: grpc.ServicerContext
    ) -> indexing_pb2.WriteResponse:
        with self._turn("Delete", context) as (call, _):
            result = self._changes.delete(request.ids, call)
        return indexing_pb2.WriteResponse(**asdict(result))


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, router: Router, desk: ScaleDesk, changes: Changes) -> None:
        self._router, self._desk, self._changes = router, desk, changes

    def Status(
        self, request: admin_pb2.StatusRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        return wire.encode_status(self._router.status())

    def Scale(
        self, request: admin_pb2.ScaleRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        asked = [wire.given_fields(request).get(n) for n in ("shards", "replicas", "wait_seconds")]
        with _reported(context):
            check_scale(*asked)
            self._desk.ask(ScaleRequest(*asked))  # type: ignore[arg-type]
        return wire.encode_status(self._router.status())

    def Compact(
        self, request: admin_pb2.CompactRequest, context: grpc.ServicerContext
    ) -> admin_pb2.CompactResponse:
        with _reported(context) as call:
            result = self._changes.compact(request.drop_previous, call)
        return admin_pb2.CompactResponse(**asdict(result))

    def SetDefaults(
        self, request: admin_pb2.SearchDefaults, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        with _reported(context) as call:
            self._changes.set_defaults(wire.given_fields(request), call)
        return wire.encode_status(self._router.status())


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[Call]:
    call = Call()
    context.add_callback(call.cancel)
    try:
        yield call
    except LatefleetError as error:
        abort(context, error)


def _sameness(spec: SearchSpec) -> tuple:
    """A filter goes by its JSON, since true and 1 are equal to Python."""
    return spec, spec.scope.filter and spec.scope.filter.json


def _check_batch(queries: int) -> None:
    if queries > MAX_BATCH_QUERIES:
        raise InvalidArgument(
            f"the batch has {queries:,} queries; send at most {MAX_BATCH_QUERIES}"
        )


def _checked_specs(batch: retrieval_pb2.SearchBatchRequest) -> list[SearchSpec]:
    _check_batch(len(batch.requests))
    specs = [wire.decode_spec(request) for request in batch.requests]
    if (hits := sum(spec.settings.k for spec in specs)) > MAX_K:
        raise InvalidArgument(f"the batch asks for {hits:,} hits; split it into {MAX_K:,} or fewer")
    check_explained(sum(spec.settings.k for spec in specs if spec.explain))
    return specs
