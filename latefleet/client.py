"""The blocking client of a running cluster."""

from collections.abc import Iterable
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


class Client:
    """Thread-safe. It connects on first use, and again by itself after a failure.

    A `timeout` is in seconds. With none, a call waits for as long as the server is alive.
    """

    def __init__(self, target: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        host, port = split_address(target)
        self.target = join_address(host, port)
        self._credentials = Credentials(host, **options)
        self._channel = open_channel(grpc, self.target, self._credentials.tls)
        self._retrieval = retrieval_pb2_grpc.RetrievalStub(self._channel)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)

    def search(
        self,
        query: Query,
        k: int = 10,
        *,
        query_maxlen: int | None = None,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        """The best `k` documents for a text, or for a [tokens, dim] array of query vectors."""
        request = wire.encode_search(check_query(query), SearchSettings(k, **options), query_maxlen)
        return wire.decode_result(self._call(self._retrieval.Search, request, timeout))

    def search_batch(
        self,
        queries: Iterable[Query],
        k: int = 10,
        *,
        query_maxlen: int | None = None,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[SearchResult]:
        """One result for each query. A long list takes several calls, each with the timeout."""
        settings = SearchSettings(k, **options)
        return [
            wire.decode_result(response)
            for batch in wire.encode_batches(check_queries(queries), settings, query_maxlen)
            for response in self._call(self._retrieval.SearchBatch, batch, timeout).responses
        ]

    def get(self, ids: Iterable[str], *, timeout: float | None = None) -> list[Document | None]:
        """Each id's document, or None where the index has none."""
        request = retrieval_pb2.GetRequest(ids=check_ids(ids))
        return wire.decode_documents(self._call(self._retrieval.Get, request, timeout).documents)

    def status(self, *, timeout: float | None = None) -> Status:
        request = admin_pb2.StatusRequest()
        return wire.decode_status(self._call(self._admin.Status, request, timeout))

    def scale(
        self,
        shards: int | None = None,
        replicas: int | None = None,
        *,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> Status:
        """Returns when the new layout serves. `wait` is the seconds to wait for new nodes."""
        request = wire.encode_scale(shards, replicas, wait)
        return wire.decode_status(self._call(self._admin.Scale, request, timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        metadata = self._credentials.metadata()
        try:
            return method(request, timeout=check_timeout(timeout), metadata=metadata)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self.target) from None
