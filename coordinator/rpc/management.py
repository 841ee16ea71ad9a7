"""The public gRPC services that change an index or a cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from time import perf_counter

import grpc

from coordinator.control import PendingScale, ScaleRequest
from coordinator.rpc.admission import call_of
from coordinator.rpc.request_scope import RequestScopes
from coordinator.rpc.scoped_writes import check_values
from coordinator.search.call import Call
from coordinator.updates.writer import IndexWriter
from latefleet import wire
from latefleet.api.errors import LatefleetError
from latefleet.api.requests import check_scale
from latefleet.api.results import WriteResult
from latefleet.api.status import Status as ClusterStatus
from latefleet.api.writes import check_deletion, check_documents, check_patches, check_write_ids
from latefleet.index.updates.commits import Caller
from latefleet.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    indexing_pb2,
    indexing_pb2_grpc,
)
from latefleet.wire.transport import abort

Count = Callable[[Call], int]  # the documents in a call's scope
_Write = indexing_pb2.UpsertRequest | indexing_pb2.UpdateRequest | indexing_pb2.DeleteRequest


class IndexingService(indexing_pb2_grpc.IndexingServicer):
    def __init__(self, changes: IndexWriter, requests: RequestScopes, count: Count) -> None:
        self._changes, self._requests, self._count = changes, requests, count

    def Upsert(
        self, request: indexing_pb2.UpsertRequest, context: grpc.ServicerContext
    ) -> indexing_pb2.WriteResponse:
        with self._requests.scope("Upsert", context) as scope:
            documents = wire.decode_written(request.documents)
            if scope.call.scope:
                check_values(scope.call.scope, check_documents(documents))
            return self._write(self._changes.upsert, documents, request, scope.call)

    def Update(
        self, request: indexing_pb2.UpdateRequest, context: grpc.ServicerContext
    ) -> indexing_pb2.WriteResponse:
        with self._requests.scope("Update", context) as scope:
            patches = wire.decode_written(request.patches)
            if scope.call.scope:
                check_values(scope.call.scope, check_patches(patches))
            return self._write(self._changes.update, patches, request, scope.call)

    def Delete(
        self, request: indexing_pb2.DeleteRequest, context: grpc.ServicerContext
    ) -> indexing_pb2.WriteResponse:
        with self._requests.scope("Delete", context) as scope:
            if not request.HasField("filter_json"):
                return self._write(self._changes.delete, request.ids, request, scope.call)
            filter_ = check_deletion(request.ids or None, wire.decode_filter(request) or {})
            return self._write(self._changes.delete_matching, filter_, request, scope.call)

    def _write(
        self, write: Callable[..., WriteResult], what: object, request: _Write, call: Call
    ) -> indexing_pb2.WriteResponse:
        result = write(what, _caller(call, request), call)
        if call.scope:
            result.documents = self._count(call)
        return indexing_pb2.WriteResponse(**asdict(result))


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(
        self,
        status: Callable[[], ClusterStatus],
        pending_scale: PendingScale,
        changes: IndexWriter,
        count: Count,
    ) -> None:
        self._count = count
        self._status, self._pending_scale, self._changes = status, pending_scale, changes

    def Status(
        self, request: admin_pb2.StatusRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        with _reported(context) as call:
            status = self._status()
            return wire.encode_status(status.of_scope(self._count(call)) if call.scope else status)

    def Scale(
        self, request: admin_pb2.ScaleRequest, context: grpc.ServicerContext
    ) -> admin_pb2.StatusResponse:
        asked = [wire.given_fields(request).get(n) for n in ("shards", "replicas", "wait_seconds")]
        with _reported(context):
            check_scale(*asked)
            self._pending_scale.ask(ScaleRequest(*asked))  # type: ignore[arg-type]
        return wire.encode_status(self._status())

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
            self._changes.set_defaults(wire.given_fields(request), _caller(call), call)
        return wire.encode_status(self._status())


def _caller(call: Call, request: _Write | None = None) -> Caller:
    write_id, abandoned = (request.write_id, request.abandoned_writes[:]) if request else ("", [])
    check_write_ids(write_id, abandoned)
    return Caller(write_id, abandoned, lambda: call.cancelled or perf_counter() >= call.deadline)


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[Call]:
    try:
        yield call_of(context)
    except LatefleetError as error:
        abort(context, error)
