"""Connections to one or more coordinators, and what happens to a call when one fails.

gRPC balances over the hosts of one DNS name and retries reads among them, but it cannot resolve a
list of names. Resolving them here would freeze their addresses and lose the names that TLS
checks. So each address of a list has channels of its own, and a read tries them in turn.
"""

import json
import random
from collections.abc import Mapping, Sequence
from math import inf
from time import monotonic
from types import ModuleType
from typing import Any, NamedTuple

import grpc

from latefleet.api.addresses import is_ip_address, join_address
from latefleet.api.errors import InvalidArgument, LatefleetError, Unavailable
from latefleet.client.calls import Result, Seconds, Steps
from latefleet.wire.transport import MAX_REQUEST_BYTES, check_timeout, open_channel

ChannelOptions = Mapping[str, int | str] | Sequence[tuple[str, int | str]]

_READS = (("latefleet.v1.Retrieval", ""), ("latefleet.v1.Admin", "Status"))
_HEALTH = "/grpc.health.v1.Health/Check"
_RETRY_POLICY = {
    "maxAttempts": 4,
    "initialBackoff": "0.05s",
    "maxBackoff": "0.2s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"],  # a server that is stopping cancels
}
# A failed attempt spends a token, and retries pause while half are spent. That half covers all the
# calls that one lost coordinator can hold, but does not let retries multiply a flood.
_RETRY_THROTTLING = {"maxTokens": 600, "tokenRatio": 0.5}
_EVERY_CHANNEL = {
    "grpc.enable_retries": 1,  # with no policy, only of a call that never reached a server
    "grpc.per_rpc_retry_buffer_size": MAX_REQUEST_BYTES,  # a larger request is not retried
    "grpc.service_config_disable_resolution": 1,  # or a DNS record could have writes retried
    "grpc.dns_min_time_between_resolutions_ms": 1_000,
}
# Despite its name, this limits the wait for a connection, which a frozen server never completes.
_LISTED = {"grpc.min_reconnect_backoff_ms": 2_000}
# These give up on a silent server after 3 s, where the usual options take 20.
_QUICK = {
    "grpc.keepalive_time_ms": 1_000,
    "grpc.keepalive_timeout_ms": 2_000,
    "grpc.http2.ping_timeout_ms": 2_000,
    # The pings that size the window would time out behind a large answer on a slow link.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**24,
}
_LARGEST_QUICK_REQUEST = 2**16  # bytes; on a slow link, pings wait behind a request too
_RANDOM = random.Random()  # which neither uses nor disturbs the program's seed


class _Method(NamedTuple):
    """A method at one address, on its two channels. A write cannot risk a false alarm."""

    quick: Any
    patient: Any
    is_read: bool

    def is_quick(self, request: Any) -> bool:
        return self.is_read and request.ByteSize() <= _LARGEST_QUICK_REQUEST

    def __call__(self, request: Any, **options: Any) -> Any:
        return (self.quick if self.is_quick(request) else self.patient)(request, **options)


class Coordinators:
    """Stands in for a channel when stubs are made. `api` is grpc or grpc.aio."""

    def __init__(
        self,
        api: ModuleType,
        addresses: Sequence[tuple[str, int]],
        tls: grpc.ChannelCredentials | None,
        given: Mapping[str, int | str],
    ) -> None:
        def connect(host: str, port: int, pings: Mapping[str, int]) -> Any:
            options = {**_options(host, self._is_list), **pings, **given}
            return open_channel(api, join_address(host, port), tls, *options.items())

        self._is_list = len(addresses) > 1
        self._pairs = [(connect(*each, _QUICK), connect(*each, {})) for each in addresses]
        self._health = [quick.unary_unary(_HEALTH) for quick, _ in self._pairs]
        self.channels = [channel for pair in self._pairs for channel in pair]

    def unary_unary(self, path: str, **coding: Any) -> _Method | list[_Method]:
        is_read = any(path.startswith(f"/{service}/{method}") for service, method in _READS)
        methods = [
            _Method(quick.unary_unary(path, **coding), patient.unary_unary(path, **coding), is_read)
            for quick, patient in self._pairs
        ]
        return methods if self._is_list else methods[0]

    def route(self, steps: Steps[Result]) -> Steps[Result]:
        """The same steps, with an address chosen for each call."""
        return self._route(steps) if self._is_list else steps

    def _route(self, steps: Steps[Result]) -> Steps[Result]:
        try:
            step = next(steps)
            while True:
                try:
                    reply = yield from self._call(*step)
                except LatefleetError as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(reply)
        except StopIteration as end:
            return end.value
        finally:
            steps.close()

    def _call(self, methods: list[_Method], request: Any, timeout: Seconds) -> Steps[Any]:
        """Tries the addresses in a random order. A write is sent to one of them only."""
        deadline = monotonic() + (check_timeout(timeout) or inf)
        failures = []
        for at in _RANDOM.sample(range(len(methods)), len(methods)):
            method = methods[at]
            try:
                if not method.is_quick(request):
                    yield self._health[at], b"", _left(deadline)
                if method.is_read:
                    return (yield from _read(method, request, deadline))
            except Unavailable as error:  # at once, if gRPC knows that the address is down
                failures.append(error)
            else:
                return (yield method, request, _left(deadline))
        # A server's own answer, such as the name of a lost shard, says more than no answer.
        raise min(failures, key=lambda error: str(error).startswith("no server answers"))


def check_channel_options(options: ChannelOptions) -> dict[str, int | str]:
    given = dict(options)
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, int | str):
            raise InvalidArgument(f"channel option {name!r} needs an integer or a string")
    return given


def _options(host: str, is_listed: bool) -> dict[str, Any]:
    # round_robin reconnects only after a back-off, where pick_first does so at the next call.
    policy = "pick_first" if is_ip_address(host) or host == "localhost" else "round_robin"
    reads = [{"service": service, "method": method} for service, method in _READS]
    config = {
        "loadBalancingConfig": [{policy: {}}],
        "methodConfig": [] if is_listed else [{"name": reads, "retryPolicy": _RETRY_POLICY}],
        "retryThrottling": _RETRY_THROTTLING,
    }
    more = _LISTED if is_listed else {}
    return {**_EVERY_CHANNEL, **more, "grpc.service_config": json.dumps(config)}


def _read(method: _Method, request: Any, deadline: float) -> Steps[Any]:
    """A server or a proxy that hangs up on frequent pings is alive, so it is asked again."""
    try:
        return (yield method, request, _left(deadline))
    except Unavailable as error:
        if "too many pings" not in str(error).lower():
            raise
    return (yield method.patient, request, _left(deadline))


def _left(deadline: float) -> float:
    return max(deadline - monotonic(), 1e-9)
