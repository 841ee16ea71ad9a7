"""The gRPC options and the error codes that clients, coordinators and shards agree on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Real
from types import ModuleType
from typing import Any, NoReturn

import grpc

from latefleet.api.addresses import join_address
from latefleet.api.errors import (
    DamagedIndex,
    DeadlineExceeded,
    InvalidArgument,
    LatefleetError,
    LayoutRefused,
    Overloaded,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
)

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the default, 4 MiB, is a few thousand hits
    ("grpc.enable_http_proxy", 0),  # or $http_proxy would be sent loopback traffic too
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit another's back-off
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Pings end a call to a frozen server without limiting how long a search may take.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
MAX_REQUEST_BYTES = 256 * 2**20

_CODES: dict[type[LatefleetError], grpc.StatusCode] = {
    InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    DamagedIndex: grpc.StatusCode.DATA_LOSS,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    LayoutRefused: grpc.StatusCode.FAILED_PRECONDITION,
    LatefleetError: grpc.StatusCode.INTERNAL,
}
_ERRORS = {code: kind for kind, code in _CODES.items()}
_OWN_ERROR = ("latefleet-error", "1")  # a trailer that marks an error as ours, not gRPC's
_LONGEST_MESSAGE = 600  # characters; percent-encoded, they must fit 8 KiB of trailers


class _NotAccepted(Overloaded, Unavailable):
    """gRPC ends a call in the same way whether its server is flooded or stopping."""


class _InlineExecutor(ThreadPoolExecutor):
    """Runs a non-blocking handler on gRPC's own thread, which saves waking another thread."""

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        done: Future = Future()
        done.set_result(function(*args, **kwargs))
        return done


_INLINE = _InlineExecutor()


def open_channel(
    api: ModuleType, target: str, tls: grpc.ChannelCredentials | None, *more: tuple[str, Any]
) -> Any:
    """`api` is grpc or grpc.aio. An option in `more` replaces the usual one."""
    options = tuple(dict((*CHANNEL_OPTIONS, *more)).items())
    return (
        api.secure_channel(target, tls, options) if tls else api.insecure_channel(target, options)
    )


def bind_server(
    host: str,
    port: int,
    threads: ThreadPoolExecutor | None,
    interceptor: grpc.ServerInterceptor | grpc.aio.ServerInterceptor,
    tls: grpc.ServerCredentials | None,
    max_request_bytes: int = MAX_REQUEST_BYTES,
    backlog: int = 1000,
    shared: bool = False,
) -> tuple[Any, str]:
    """Returns a server that is not yet started, and its address. Port 0 takes any free one.

    Up to `backlog` calls of each method wait inside gRPC for Python to accept them. gRPC itself
    ends any more as CANCELLED. Only a `shared` port can be bound by other processes too.
    """
    options = (
        ("grpc.so_reuseport", int(shared)),
        ("grpc.server.max_pending_requests", backlog),
        ("grpc.server.max_pending_requests_hard_limit", backlog),
        ("grpc.max_receive_message_length", max_request_bytes),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),  # readers ping every second
    )
    api = grpc.aio if isinstance(interceptor, grpc.aio.ServerInterceptor) else grpc
    server = api.server(threads, interceptors=(interceptor,), options=options)
    address = join_address(host, port)
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        return server, join_address(host, port)
    except RuntimeError:
        raise InvalidArgument(
            f"cannot listen on {address}: it is in use, or is not an address "
            "of this machine; choose another with --listen"
        ) from None


def code_of(error: Exception) -> grpc.StatusCode:
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(codes, grpc.StatusCode.INTERNAL)


def abort(
    context: grpc.ServicerContext, error: LatefleetError, *trailers: tuple[str, str]
) -> NoReturn:
    context.set_trailing_metadata((_OWN_ERROR, *trailers))
    context.abort(code_of(error), str(error)[:_LONGEST_MESSAGE])
    raise AssertionError("abort returned")


def refusal(error: LatefleetError) -> grpc.RpcMethodHandler:
    """Ends a call of any kind with `error`, and reads none of its messages."""

    def refuse(requests: object, context: grpc.ServicerContext) -> None:
        abort(context, error)

    refuse.experimental_thread_pool = _INLINE  # type: ignore[attr-defined]
    return grpc.stream_stream_rpc_method_handler(refuse)


def own_error(error: grpc.RpcError) -> LatefleetError | None:
    """The error that the server passed to `abort`, if that is how the call ended."""
    if _OWN_ERROR not in tuple(error.trailing_metadata() or ()):
        return None
    return _ERRORS.get(error.code(), LatefleetError)(error.details())


def from_rpc_error(error: grpc.RpcError, target: str) -> LatefleetError:
    """The error that the server raised, or one that says why it was not reached."""
    if own := own_error(error):
        return own
    code, details = error.code(), error.details()
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"{target} did not answer within the timeout")
    if code == grpc.StatusCode.CANCELLED and details == code.name:
        return _NotAccepted(
            f"{target} did not accept the call, since it is overloaded or stopping; retry after "
            "a pause"
        )
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unavailable(
            f"no server answers at {target}; check the address and the TLS settings, and that "
            f"`latefleet serve` is running and ready ({details})"
        )
    return LatefleetError(f"the call to {target} failed with {code.name}: {details}")


def check_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or not timeout > 0:
        raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
    # gRPC takes a deadline that overflows its clock as one that has passed.
    return float(timeout) if timeout < 1e9 else None
