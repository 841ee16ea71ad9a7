"""The blocking and asyncio clients. Both take their methods from `Calls`."""

from collections.abc import Callable, Coroutine
from functools import cached_property, wraps
from inspect import signature
from typing import Any, Concatenate, ParamSpec, Self, Unpack, get_args

import grpc

from latefleet.api.addresses import DEFAULT_ADDRESS, join_address, split_address
from latefleet.client.calls import Calls, Result, Steps
from latefleet.client.credentials import ClientOptions, Credentials
from latefleet.wire.transport import check_timeout, from_rpc_error, open_channel

Arguments = ParamSpec("Arguments")


def _blocking(
    call: Callable[Concatenate[Calls, Arguments], Steps[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    def method(self: "Client", *args: Any, **kwargs: Any) -> Result:
        return self._send(call(self._calls, *args, **kwargs))

    return _described_as(call, method)


def _awaitable(
    call: Callable[Concatenate[Calls, Arguments], Steps[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def method(self: "AsyncClient", *args: Any, **kwargs: Any) -> Result:
        return await self._send(call(self._calls, *args, **kwargs))

    return _described_as(call, method)


def _described_as(call: Callable, method: Any) -> Any:
    """Gives `method` the name, docstring and parameters of `call`, and the type of its result."""
    declared = signature(call)
    result = get_args(declared.return_annotation)[-1]
    wraps(call)(method)
    method.__signature__ = declared.replace(return_annotation=result)
    method.__annotations__ = call.__annotations__ | {"return": result}
    return method


class Client:
    """Thread-safe. It connects on first use, and again by itself after a failure.

    A `timeout` is in seconds. With none, a call waits for as long as the server is alive.
    """

    def __init__(self, target: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        host, port = split_address(target)
        self.target = join_address(host, port)
        self._credentials = Credentials(host, **options)
        self._channel = open_channel(grpc, self.target, self._credentials.tls)
        self._calls = Calls(self._channel)

    search = _blocking(Calls.search)
    search_batch = _blocking(Calls.search_batch)
    rerank = _blocking(Calls.rerank)
    why = _blocking(Calls.why)
    encode = _blocking(Calls.encode)
    get = _blocking(Calls.get)
    upsert = _blocking(Calls.upsert)
    delete = _blocking(Calls.delete)
    compact = _blocking(Calls.compact)
    set_defaults = _blocking(Calls.set_defaults)
    status = _blocking(Calls.status)
    scale = _blocking(Calls.scale)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, steps: Steps[Result]) -> Result:
        resume: Callable[[Any], Any]
        try:
            method, request, timeout = next(steps)
            while True:
                metadata, limit = self._credentials.metadata(), check_timeout(timeout)
                try:
                    reply = method(request, timeout=limit, metadata=metadata)
                    resume = steps.send
                except grpc.RpcError as error:
                    reply, resume = from_rpc_error(error, self.target), steps.throw
                method, request, timeout = resume(reply)
        except StopIteration as end:
            return end.value
        finally:
            steps.close()


class AsyncClient:
    """`Client`, with coroutines. It belongs to the event loop that first uses it."""

    def __init__(self, target: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        host, port = split_address(target)
        self.target = join_address(host, port)
        self._credentials = Credentials(host, **options)

    search = _awaitable(Calls.search)
    search_batch = _awaitable(Calls.search_batch)
    rerank = _awaitable(Calls.rerank)
    why = _awaitable(Calls.why)
    encode = _awaitable(Calls.encode)
    get = _awaitable(Calls.get)
    upsert = _awaitable(Calls.upsert)
    delete = _awaitable(Calls.delete)
    compact = _awaitable(Calls.compact)
    set_defaults = _awaitable(Calls.set_defaults)
    status = _awaitable(Calls.status)
    scale = _awaitable(Calls.scale)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        # A channel binds to the running event loop, and a client may be made before one runs.
        return open_channel(grpc.aio, self.target, self._credentials.tls)

    @cached_property
    def _calls(self) -> Calls:
        return Calls(self._channel)

    async def _send(self, steps: Steps[Result]) -> Result:
        resume: Callable[[Any], Any]
        try:
            method, request, timeout = next(steps)
            while True:
                metadata, limit = self._credentials.metadata(), check_timeout(timeout)
                try:
                    reply = await method(request, timeout=limit, metadata=metadata)
                    resume = steps.send
                except grpc.RpcError as error:
                    reply, resume = from_rpc_error(error, self.target), steps.throw
                method, request, timeout = resume(reply)
        except StopIteration as end:
            return end.value
        finally:
            steps.close()
