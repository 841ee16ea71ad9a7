"""Lets a gRPC servicer answer an HTTP request."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from time import perf_counter
from typing import NoReturn

from grpc import StatusCode

_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.FAILED_PRECONDITION: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class HttpError(Exception):
    def __init__(self, code: StatusCode, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.code, self.status = code, status or _HTTP_STATUSES.get(code, 500)


class HttpContext:
    """The part of `grpc.ServicerContext` that the services use."""

    def __init__(self, headers: Mapping[str, str], timeout: float) -> None:
        self._headers, self._deadline = headers, perf_counter() + timeout
        self._ended: Future[None] = Future()
        self.trailers: dict[str, str] = {}

    def invocation_metadata(self) -> Iterable[tuple[str, str]]:
        return self._headers.items()

    def time_remaining(self) -> float:
        return max(0.0, self._deadline - perf_counter())

    def add_callback(self, callback: Callable[[], None]) -> bool:
        self._ended.add_done_callback(lambda _: callback())
        return True

    def set_trailing_metadata(self, trailers: Iterable[tuple[str, str]]) -> None:
        self.trailers = dict(trailers)

    def abort(self, code: StatusCode, details: str) -> NoReturn:
        raise HttpError(code, details)

    def end(self) -> None:
        """Runs the callbacks, once the request is answered, has timed out, or is abandoned."""
        self._ended.set_result(None)
