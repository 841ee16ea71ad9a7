"""Passes each gRPC call through the gate, and runs its handler on the event loop or on a thread.

Handlers are plain functions, which HTTP calls too.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from coordinator.event_loop import in_greenlet, wait
from coordinator.rpc.admission import Gate, Ticket, TooHeavyForLoop
from latefleet.api.errors import InvalidArgument, LatefleetError
from latefleet.v1 import retrieval_pb2
from latefleet.wire.transport import abort

_OWN_SERVICES, _SEARCH = "/latefleet.v1.", "/latefleet.v1.Retrieval/Search"
# A search runs on the loop only if it waits for nothing but the encoder and shards, and is
# little work.
_BRIEF_BYTES, _BRIEF_VECTORS, _BRIEF_K, _BRIEF_TEXT = 2**18, 64, 100, 1000
_BRIEF_NAMES = {
    *("vectors", "k", "fields", "filter_json", "normalize", "min_score", "trace", "allow_partial"),
    *("effort", "ncells", "ndocs", "max_vectors", "centroid_threshold"),
    *("query", "query_maxlen", "use_defaults", "use_cache"),
}
_BRIEF_FIELDS = {f for f in retrieval_pb2.SearchRequest.DESCRIPTOR.fields if f.name in _BRIEF_NAMES}


class _Aborted(Exception):
    pass


class _Context:
    """The part of `grpc.ServicerContext` that the services use. Any thread may use it."""

    __slots__ = ("_callbacks", "_deadline", "_has_left", "_metadata", "trailers")

    def __init__(self, rpc: grpc.aio.ServicerContext) -> None:
        seconds = rpc.time_remaining()
        self._deadline = inf if seconds is None else perf_counter() + seconds
        self._metadata = rpc.invocation_metadata()
        self._callbacks: list[Callable[[], None]] = []
        self._has_left = False
        self.trailers: Iterable[tuple[str, str]] = ()

    def invocation_metadata(self) -> Iterable[tuple[str, str]]:
        return self._metadata

    def time_remaining(self) -> float:
        return max(0.0, self._deadline - perf_counter())

    def add_callback(self, callback: Callable[[], None]) -> bool:
        """It is called, perhaps twice, if the caller leaves before the answer."""
        self._callbacks.append(callback)
        if self._has_left:
            callback()
        return True

    def set_trailing_metadata(self, trailers: Iterable[tuple[str, str]]) -> None:
        self.trailers = trailers

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise _Aborted(code, details)

    def leave(self) -> None:
        self._has_left = True
        for callback in self._callbacks:
            callback()

    def check_present(self) -> None:
        if self._has_left:
            raise asyncio.CancelledError


class Dispatcher(grpc.aio.ServerInterceptor):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler | None:
        if known := self._handlers.get(method := handler_call_details.method):
            return known
        if (handler := await continuation(handler_call_details)) is None:
            return None
        if method.startswith(_OWN_SERVICES):
            return self._handlers.setdefault(method, self._admitted(method, handler))
        try:  # health and reflection, which are coroutines
            self._gate.check(method, dict(handler_call_details.invocation_metadata))
        except LatefleetError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return handler

    def _admitted(self, method: str, handler: grpc.RpcMethodHandler) -> grpc.RpcMethodHandler:
        """It takes its request as a stream, so that the message is read only once it has a slot."""

        def serve(rpc: grpc.aio.ServicerContext, context: _Context) -> bytes:
            try:
                ticket = self._gate.admit_slowly(method, dict(context.invocation_metadata()))
                context.add_callback(ticket.call.cancel)
                with ticket:
                    message = wait(rpc.read())
                    context.check_present()
                    if not isinstance(message, bytes):
                        raise InvalidArgument("the call has no request")
                    if method == _SEARCH and (request := _brief_search(message)):
                        with suppress(TooHeavyForLoop):
                            return handler.unary_unary(request, context).SerializeToString()
                    return _on_thread(ticket, partial(_answer, handler, message, context))
            except LatefleetError as error:
                abort(context, error)

        async def answer(requests: object, rpc: grpc.aio.ServicerContext) -> bytes:
            context = _Context(rpc)
            try:
                response = await in_greenlet(partial(serve, rpc, context), context.leave)
            except _Aborted as aborted:
                context.check_present()
                await rpc.abort(*aborted.args, context.trailers)
            context.check_present()
            rpc.set_trailing_metadata(context.trailers)
            return response

        return grpc.stream_unary_rpc_method_handler(answer)


async def _refuse(error: LatefleetError, requests: object, rpc: grpc.aio.ServicerContext) -> None:
    context = _Context(rpc)
    try:
        abort(context, error)
    except _Aborted as aborted:
        await rpc.abort(*aborted.args, context.trailers)


def _parsed(parse: Callable[[bytes], Any], message: bytes) -> Any:
    try:
        return parse(message)
    except DecodeError:
        raise InvalidArgument("the request is not a valid message of this method") from None


def _brief_search(message: bytes) -> retrieval_pb2.SearchRequest | None:
    if len(message) > _BRIEF_BYTES:
        return None
    request = _parsed(retrieval_pb2.SearchRequest.FromString, message)
    is_brief = (
        len(message) <= request.vectors.dim * 4 * _BRIEF_VECTORS + _BRIEF_TEXT
        and request.k <= _BRIEF_K
        and len(request.filter_json) <= _BRIEF_TEXT
        and _BRIEF_FIELDS.issuperset(dict(request.ListFields()))
    )
    return request if is_brief else None


def _on_thread(ticket: Ticket, work: Callable[[], bytes]) -> bytes:
    """Waits for the work even if the caller leaves, so that it keeps its slot while it runs."""
    done = asyncio.wrap_future(ticket.on_thread(work))
    while not done.done():
        wait(asyncio.shield(done))
    return done.result()


def _answer(handler: grpc.RpcMethodHandler, message: bytes, context: _Context) -> bytes:
    request = _parsed(handler.request_deserializer, message)
    return handler.unary_unary(request, context).SerializeToString()
