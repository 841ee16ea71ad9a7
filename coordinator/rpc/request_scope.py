"""What surrounds every public read and write: its id, its error status and its telemetry."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from coordinator.rpc.admission import RequestPool
from coordinator.search.call import Call
from coordinator.telemetry.observer import Observer
from latefleet.api.errors import LatefleetError
from latefleet.api.results import SearchResult
from latefleet.wire.transport import abort

_REQUEST_ID = "x-request-id"
_LONGEST_REQUEST_ID = 128


class RequestScopes:
    def __init__(self, threads: RequestPool, observer: Observer) -> None:
        self._threads, self._observer = threads, observer

    @contextmanager
    def scope(
        self, method: str, context: grpc.ServicerContext
    ) -> Iterator[tuple[Call, list[SearchResult]]]:
        """Gives the call, and a list to which the handler adds its results for the telemetry."""
        call, metadata = self._threads.begin(context), dict(context.invocation_metadata())
        given = metadata.get(_REQUEST_ID, "")[:_LONGEST_REQUEST_ID]
        is_plain = given and given.isascii() and given.isprintable()
        request_id = given if is_plain else f"{random.getrandbits(64):016x}"
        trailer = (_REQUEST_ID, request_id)
        results: list[SearchResult] = []
        try:
            self._threads.check_time_left(call)
            yield call, results
        except Exception as error:
            self._observer.ended(method, request_id, metadata, call, (), error)
            bug = LatefleetError(f"the coordinator failed; see request {request_id} in its log")
            abort(context, error if isinstance(error, LatefleetError) else bug, trailer)
        for result in results:
            result.request_id = request_id
        context.set_trailing_metadata((trailer,))
        self._observer.ended(method, request_id, metadata, call, results)
