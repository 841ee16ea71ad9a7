"""The asyncio client of a running cluster."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from latefleet import wire
from latefleet.addresses import DEFAULT_ADDRESS, join_address, split_address
from latefleet.credentials import ClientOptions, Credentials
from latefleet.requests import Query, SearchOptions, check_ids, check_queries, check_query
from latefleet.results import Document, SearchResult
from latefleet.settings import SearchSettings
from latefleet.status import Status
from latefleet.transport import check_timeout, from_rpc_error, open_channel
from latefleet.v1 import admin_pb2, admin_pb2_grpc, retrieval_pb2, retrieval_pb2_grpc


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
        query_maxlen: int | None = None,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        request = wire.encode_search(check_query(query), SearchSettings(k, **options), query_maxlen)
        return wire.decode_result(await self._call(self._retrieval.Search, request, timeout))

    async def search_batch(
        self,
        queries: Iterable[Query],
        k: int = 10,
        *,
        query_maxlen: int | None = None,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[SearchResult]:
        settings = SearchSettings(k, **options)
        results: list[SearchResult] = []
        for batch in wire.encode_batches(check_queries(queries), settings, query_maxlen):
            reply = await self._call(self._retrieval.SearchBatch, batch, timeout)
            results += map(wire.decode_result, reply.responses)
        return results

    async def get(
        self, ids: Iterable[str], *, timeout: float | None = None
    ) -> list[Document | None]:
        request = retrieval_pb2.GetRequest(ids=check_ids(ids))
        reply = await self._call(self._retrieval.Get, request, timeout)
        return wire.decode_documents(reply.documents)

    async def status(self, *, timeout: float | None = None) -> Status:
        request = admin_pb2.StatusRequest()
        return wire.decode_status(await self._call(self._admin.Status, request, timeout))

    async def scale(
        self,
        shards: int | None = None,
        replicas: int | None = None,
        *,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> Status:
        request = wire.encode_scale(shards, replicas, wait)
        return wire.decode_status(await self._call(self._admin.Scale, request, timeout))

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
    def _retrieval(self) -> retrieval_pb2_grpc.RetrievalStub:
        return retrieval_pb2_grpc.RetrievalStub(self._channel)

    @cached_property
    def _admin(self) -> admin_pb2_grpc.AdminStub:
        return admin_pb2_grpc.AdminStub(self._channel)

    async def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        metadata = self._credentials.metadata()
        try:
            return await method(request, timeout=check_timeout(timeout), metadata=metadata)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self.target) from None
