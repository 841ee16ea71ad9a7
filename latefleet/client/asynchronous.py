"""The asyncio client of a running cluster."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self, Unpack

import grpc
import numpy as np

from latefleet.api.addresses import DEFAULT_ADDRESS, join_address, split_address
from latefleet.api.explanations import Verdict
from latefleet.api.requests import Query
from latefleet.api.results import Compaction, Document, SearchResult, WriteResult
from latefleet.api.specs import ResultOptions, SearchOptions
from latefleet.api.status import Status
from latefleet.api.writes import NewDocument
from latefleet.client.calls import Calls, Result, Steps
from latefleet.client.credentials import ClientOptions, Credentials
from latefleet.wire.transport import check_timeout, from_rpc_error, open_channel


class AsyncClient:
    """`Client`, with coroutines. It belongs to the event loop that first uses it."""

    def __init__(self, target: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        host, port = split_address(target)
        self.target = join_address(host, port)
        self._credentials = Credentials(host, **options)

    async def search(
        self,
        query: Query,
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        return await self._send(self._calls.search(query, k, options), timeout)

    async def search_batch(
        self,
        queries: Iterable[Query],
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[SearchResult]:
        return await self._send(self._calls.search_batch(queries, k, options), timeout)

    async def rerank(
        self,
        query: Query,
        ids: Iterable[str] | None = None,
        *,
        texts: Iterable[str] | None = None,
        k: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ResultOptions],
    ) -> SearchResult:
        return await self._send(self._calls.rerank(query, ids, texts, k, options), timeout)

    async def why(
        self,
        query: Query,
        id: str,
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> Verdict:
        return await self._send(self._calls.why(query, id, k, options), timeout)

    async def encode(
        self,
        queries: Iterable[str],
        *,
        query_maxlen: int | None = None,
        timeout: float | None = None,
    ) -> list[np.ndarray]:
        return await self._send(self._calls.encode(queries, query_maxlen), timeout)

    async def get(
        self, ids: Iterable[str], *, vectors: bool = False, timeout: float | None = None
    ) -> list[Document | None]:
        return await self._send(self._calls.get(ids, vectors), timeout)

    async def upsert(
        self, documents: Iterable[NewDocument], *, timeout: float | None = None
    ) -> WriteResult:
        return await self._send(self._calls.upsert(documents), timeout)

    async def delete(self, ids: Iterable[str], *, timeout: float | None = None) -> WriteResult:
        return await self._send(self._calls.delete(ids), timeout)

    async def compact(
        self, *, drop_previous: bool = False, timeout: float | None = None
    ) -> Compaction:
        return await self._send(self._calls.compact(drop_previous), timeout)

    async def set_defaults(
        self, defaults: Mapping[str, Any], *, timeout: float | None = None
    ) -> Status:
        return await self._send(self._calls.set_defaults(defaults), timeout)

    async def status(self, *, timeout: float | None = None) -> Status:
        return await self._send(self._calls.status(), timeout)

    async def scale(
        self,
        shards: int | None = None,
        replicas: int | None = None,
        *,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> Status:
        return await self._send(self._calls.scale(shards, replicas, wait), timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        # A channel takes the loop that is current, and a client may be made before one runs.
        return open_channel(grpc.aio, self.target, self._credentials.tls)

    @cached_property
    def _calls(self) -> Calls:
        return Calls(self._channel)

    async def _send(self, steps: Steps[Result], timeout: float | None) -> Result:
        resume: Callable[[Any], tuple[Any, Any]]
        try:
            method, request = next(steps)
            while True:
                metadata, limit = self._credentials.metadata(), check_timeout(timeout)
                try:
                    reply = await method(request, timeout=limit, metadata=metadata)
                    resume = steps.send
                except grpc.RpcError as error:
                    reply, resume = from_rpc_error(error, self.target), steps.throw
                method, request = resume(reply)
        except StopIteration as end:
            return end.value
        finally:
            steps.close()
