"""Keeps a shard's port to the coordinators that hold the cluster's secret."""

import hmac
from collections.abc import Callable
from typing import Any

import grpc

_KEY = "latefleet-secret"


def secret_metadata(secret: str) -> tuple[tuple[str, str], ...]:
    return ((_KEY, secret),)


class RequireSecret(grpc.ServerInterceptor):
    """Guards every method, and refuses before any request is read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def intercept_service(
        self, continuation: Callable, handler_call_details: grpc.HandlerCallDetails
    ) -> grpc.RpcMethodHandler:
        given = dict(handler_call_details.invocation_metadata).get(_KEY, "")
        if hmac.compare_digest(given.encode(), self._secret):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: Any, context: grpc.ServicerContext) -> None:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "this is a shard's internal port; connect to the address that `latefleet serve` prints",
    )
