"""What surrounds every public read and write: its id, its error status and its telemetry."""

import random

import grpc

from coordinator.rpc.admission import ticket_of
from coordinator.search.answer import Answer
from coordinator.telemetry.observer import Observer
from latefleet.api.errors import LatefleetError
from latefleet.wire.transport import abort

_REQUEST_ID = "x-request-id"
_LONGEST_REQUEST_ID = 128


class RequestScopes:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def scope(self, method: str, context: grpc.ServicerContext) -> "Request":
        return Request(self, method, context)


class Request:
    """A context manager round a handler, which adds its `answers` for the telemetry."""

    __slots__ = ("_context", "_metadata", "_method", "_scopes", "_ticket", "answers", "call", "id")

    def __init__(self, scopes: RequestScopes, method: str, context: grpc.ServicerContext) -> None:
        self._scopes, self._method, self._context = scopes, method, context
        self._ticket = ticket_of(context)
        self.call = self._ticket.call
        self._metadata = dict(context.invocation_metadata())
        given = self._metadata.get(_REQUEST_ID, "")[:_LONGEST_REQUEST_ID]
        is_plain = given and given.isascii() and given.isprintable()
        self.id: str = given if is_plain else f"{random.getrandbits(64):016x}"
        self.answers: list[Answer] = []

    def __enter__(self) -> "Request":
        try:
            self._ticket.check_time_left()
        except LatefleetError as error:
            self.__exit__(None, error, None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        about, trailer = (self._method, self.id, self._metadata, self.call), (_REQUEST_ID, self.id)
        if error is None:
            self._context.set_trailing_metadata((trailer,))
            self._scopes.observer.ended(*about, self.answers)
        elif isinstance(error, Exception):
            self._scopes.observer.ended(*about, (), error)
            bug = LatefleetError(f"the coordinator failed; see request {self.id} in its log")
            abort(self._context, error if isinstance(error, LatefleetError) else bug, trailer)
