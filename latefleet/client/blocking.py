"""The blocking client of a running cluster."""

from collections.abc import Callable, Iterable, Mapping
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

    def search(
        self,
        query: Query,
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        """The best `k` documents for a text, or for a [tokens, dim] array of query vectors."""
        return self._send(self._calls.search(query, k, options), timeout)

    def search_batch(
        self,
        queries: Iterable[Query],
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[SearchResult]:
        """One result for each query. A long list takes several calls, each with the timeout."""
        return self._send(self._calls.search_batch(queries, k, options), timeout)

    def rerank(
        self,
        query: Query,
        ids: Iterable[str] | None = None,
        *,
        texts: Iterable[str] | None = None,
        k: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ResultOptions],
    ) -> SearchResult:
        """Orders stored documents, or else texts, by MaxSim."""
        return self._send(self._calls.rerank(query, ids, texts, k, options), timeout)

    def why(
        self,
        query: Query,
        id: str,
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> Verdict:
        """Which stage of that search loses a document, and what would find it."""
        return self._send(self._calls.why(query, id, k, options), timeout)

    def encode(
        self,
        queries: Iterable[str],
        *,
        query_maxlen: int | None = None,
        timeout: float | None = None,
    ) -> list[np.ndarray]:
        """The float32 [tokens, dim] vectors that each text is searched with."""
        return self._send(self._calls.encode(queries, query_maxlen), timeout)

    def get(
        self, ids: Iterable[str], *, vectors: bool = False, timeout: float | None = None
    ) -> list[Document | None]:
        """Each id's document, or None where the index has none."""
        return self._send(self._calls.get(ids, vectors), timeout)

    def upsert(
        self, documents: Iterable[NewDocument], *, timeout: float | None = None
    ) -> WriteResult:
        """Adds or replaces all of the documents, or none. This client's later reads see them."""
        return self._send(self._calls.upsert(documents), timeout)

    def delete(self, ids: Iterable[str], *, timeout: float | None = None) -> WriteResult:
        return self._send(self._calls.delete(ids), timeout)

    def compact(self, *, drop_previous: bool = False, timeout: float | None = None) -> Compaction:
        return self._send(self._calls.compact(drop_previous), timeout)

    def set_defaults(self, defaults: Mapping[str, Any], *, timeout: float | None = None) -> Status:
        """Stores the settings that searches use where they give none."""
        return self._send(self._calls.set_defaults(defaults), timeout)

    def status(self, *, timeout: float | None = None) -> Status:
        return self._send(self._calls.status(), timeout)

    def scale(
        self,
        shards: int | None = None,
        replicas: int | None = None,
        *,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> Status:
        """Returns when the new layout serves. `wait` is the seconds to wait for new nodes."""
        return self._send(self._calls.scale(shards, replicas, wait), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, steps: Steps[Result], timeout: float | None) -> Result:
        resume: Callable[[Any], tuple[Any, Any]]
        try:
            method, request = next(steps)
            while True:
                metadata, limit = self._credentials.metadata(), check_timeout(timeout)
                try:
                    reply = method(request, timeout=limit, metadata=metadata)
                    resume = steps.send
                except grpc.RpcError as error:
                    reply, resume = from_rpc_error(error, self.target), steps.throw
                method, request = resume(reply)
        except StopIteration as end:
            return end.value
        finally:
            steps.close()
