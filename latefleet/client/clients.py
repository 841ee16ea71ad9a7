"""The blocking and asyncio clients. Both take their methods from `Calls`."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cached_property, partial, wraps
from inspect import signature
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, Self, Unpack, get_args

import grpc

from latefleet.api.addresses import DEFAULT_ADDRESS, join_address, split_addresses
from latefleet.api.scans import AsyncScan, Scan, ScanOptions, scan_spec
from latefleet.client.calls import Calls, Result, Steps
from latefleet.client.credentials import ClientOptions, Credentials
from latefleet.client.failover import ChannelOptions, Coordinators, check_channel_options
from latefleet.wire.transport import check_timeout, from_rpc_error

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


class _Connected:
    def __init__(
        self,
        api: ModuleType,
        target: str | Iterable[str],
        channel_options: ChannelOptions,
        options: ClientOptions,
    ) -> None:
        addresses, given = split_addresses(target), check_channel_options(channel_options)
        self.target = ",".join(join_address(*each) for each in addresses)
        self._credentials = Credentials(*(host for host, _ in addresses), **options)
        self._connect = partial(Coordinators, api, addresses, self._credentials.tls, given)

    @cached_property
    def _coordinators(self) -> Coordinators:
        # An asyncio channel binds to the running loop, and a client may be made before one runs.
        return self._connect()

    @cached_property
    def _calls(self) -> Calls:
        return Calls(self._coordinators)


class Client(_Connected):
    """Thread-safe. It connects on first use, and again by itself after a failure.

    `target` is HOST:PORT, or a list of them. Calls are spread over all of those coordinators, and
    a read that one fails to answer goes to another. `channel_options` are gRPC's own.
    A `timeout` is in seconds, and covers all attempts. With none, a call waits for as long as
    the server is alive.
    """

    def __init__(
        self,
        target: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        channel_options: ChannelOptions = (),
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(grpc, target, channel_options, options)
        self._calls = Calls(self._coordinators)  # now, since threads could race to make it

    search = _blocking(Calls.search)
    search_batch = _blocking(Calls.search_batch)
    rerank = _blocking(Calls.rerank)
    why = _blocking(Calls.why)
    encode = _blocking(Calls.encode)
    get = _blocking(Calls.get)
    count = _blocking(Calls.count)
    upsert = _blocking(Calls.upsert)
    update = _blocking(Calls.update)
    delete = _blocking(Calls.delete)
    compact = _blocking(Calls.compact)
    set_defaults = _blocking(Calls.set_defaults)
    status = _blocking(Calls.status)
    scale = _blocking(Calls.scale)

    def scan(
        self,
        filter: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[ScanOptions],
    ) -> Scan:
        """The documents that pass the filter, from one generation. `timeout` is for each page."""
        spec = scan_spec(filter, **options)
        return Scan(spec, lambda place: self._send(self._calls.scan_page(place, timeout)))

    def close(self) -> None:
        for channel in self._coordinators.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, steps: Steps[Result]) -> Result:
        resume: Callable[[Any], Any]
        steps = self._coordinators.route(steps)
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


class AsyncClient(_Connected):
    """`Client`, with coroutines. It belongs to the event loop that first uses it."""

    def __init__(
        self,
        target: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        channel_options: ChannelOptions = (),
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(grpc.aio, target, channel_options, options)

    search = _awaitable(Calls.search)
    search_batch = _awaitable(Calls.search_batch)
    rerank = _awaitable(Calls.rerank)
    why = _awaitable(Calls.why)
    encode = _awaitable(Calls.encode)
    get = _awaitable(Calls.get)
    count = _awaitable(Calls.count)
    upsert = _awaitable(Calls.upsert)
    update = _awaitable(Calls.update)
    delete = _awaitable(Calls.delete)
    compact = _awaitable(Calls.compact)
    set_defaults = _awaitable(Calls.set_defaults)
    status = _awaitable(Calls.status)
    scale = _awaitable(Calls.scale)

    def scan(
        self,
        filter: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[ScanOptions],
    ) -> AsyncScan:
        """As `Client.scan`, for `async for`."""
        spec = scan_spec(filter, **options)
        return AsyncScan(spec, lambda place: self._send(self._calls.scan_page(place, timeout)))

    async def close(self) -> None:
        for channel in self._coordinators.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, steps: Steps[Result]) -> Result:
        resume: Callable[[Any], Any]
        steps = self._coordinators.route(steps)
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
