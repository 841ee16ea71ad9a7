"""Every client method, written once for both clients.

A method is a generator that does no I/O. It yields each gRPC call that it needs, and the client
makes that call, blocking or with asyncio, and then sends in the reply or throws in the error.
"""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, Unpack

import numpy as np

from latefleet import wire
from latefleet.api.errors import InvalidArgument, Overloaded
from latefleet.api.explanations import Verdict
from latefleet.api.filters import Filter
from latefleet.api.requests import (
    MAX_BATCH_QUERIES,
    Query,
    check_ids,
    check_queries,
    check_query,
    check_query_maxlen,
    check_texts,
)
from latefleet.api.results import Compaction, Document, SearchResult, WriteResult
from latefleet.api.scans import Page, ScanSpec
from latefleet.api.specs import check_candidates, rerank_spec, search_spec
from latefleet.api.status import Status
from latefleet.api.writes import (
    MAX_ABANDONED_WRITES,
    NewDocument,
    check_defaults,
    check_deletion,
    check_documents,
    check_patches,
)
from latefleet.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    indexing_pb2,
    indexing_pb2_grpc,
    retrieval_pb2,
    retrieval_pb2_grpc,
)
from latefleet.v1.keywords import RerankOptions, SearchOptions

Result = TypeVar("Result")
Seconds: TypeAlias = float | None
Steps: TypeAlias = Generator[tuple[Any, Any, Seconds], Any, Result]  # stub method, request, timeout

_log = logging.getLogger(__name__)


class Calls:
    def __init__(self, channel: Any) -> None:
        self._retrieval = retrieval_pb2_grpc.RetrievalStub(channel)
        self._indexing = indexing_pb2_grpc.IndexingStub(channel)
        self._admin = admin_pb2_grpc.AdminStub(channel)
        self._written = 0  # the generation of this client's last write
        self._abandoned: deque[str] = deque(maxlen=MAX_ABANDONED_WRITES)  # ids of writes
        self._lock = threading.Lock()

    def search(
        self,
        query: Query,
        k: int = 10,
        *,
        timeout: Seconds = None,
        **options: Unpack[SearchOptions],
    ) -> Steps[SearchResult]:
        """The best `k` documents for a text, or for a [tokens, dim] array of query vectors."""
        request = wire.encode_search(check_query(query), search_spec(k, **options))
        reply = yield from self._read(self._retrieval.Search, request, timeout, [request])
        return wire.decode_result(reply, request.explain)

    def search_batch(
        self,
        queries: Iterable[Query],
        k: int = 10,
        *,
        timeout: Seconds = None,
        **options: Unpack[SearchOptions],
    ) -> Steps[list[SearchResult]]:
        """One result for each query. A long list takes several calls, each with the timeout."""
        results: list[SearchResult] = []
        spec, method = search_spec(k, **options), self._retrieval.SearchBatch
        checked, most = check_queries(queries), MAX_BATCH_QUERIES
        while rest := checked[len(results) : len(results) + most]:
            batch = wire.encode_batch(rest, spec)
            reply = yield from self._read(method, batch, timeout, batch.requests)
            results += (wire.decode_result(each, spec.explain) for each in reply.responses)
            # A server also searches the queries whose answers do not fit, so send few more.
            most = 2 * len(reply.responses)
        return results

    def rerank(
        self,
        query: Query,
        ids: Iterable[str] | None = None,
        *,
        texts: Iterable[str] | None = None,
        k: int | None = None,
        timeout: Seconds = None,
        **options: Unpack[RerankOptions],
    ) -> Steps[SearchResult]:
        """Orders stored documents, or else texts, by MaxSim."""
        spec = rerank_spec(k, **options)
        request = wire.encode_rerank(check_query(query), check_candidates(ids, texts), spec)
        reply = yield from self._read(self._retrieval.Rerank, request, timeout, [request])
        return wire.decode_result(reply, spec.explain)

    def why(
        self,
        query: Query,
        id: str,
        k: int = 10,
        *,
        timeout: Seconds = None,
        **options: Unpack[SearchOptions],
    ) -> Steps[Verdict]:
        """Says which stage of that search loses a document, and what would find it."""
        search = wire.encode_search(check_query(query), search_spec(k, **options))
        request = retrieval_pb2.WhyRequest(search=search, id=check_ids([id])[0])
        reply = yield from self._read(self._retrieval.Why, request, timeout, [request.search])
        return wire.decode_verdict(reply)

    def encode(
        self, queries: Iterable[str], *, query_maxlen: int | None = None, timeout: Seconds = None
    ) -> Steps[list[np.ndarray]]:
        """The float32 [tokens, dim] vectors that each text is searched with."""
        check_query_maxlen(query_maxlen)
        texts = check_texts(queries)
        encoded: list[np.ndarray] = []
        for start in range(0, len(texts), MAX_BATCH_QUERIES):
            batch = map(str, texts[start : start + MAX_BATCH_QUERIES])
            request = retrieval_pb2.EncodeRequest(queries=batch, query_maxlen=query_maxlen)
            reply = yield self._retrieval.Encode, request, timeout
            encoded += map(wire.decode_vectors, reply.vectors)
        return encoded

    def get(
        self, ids: Iterable[str], *, vectors: bool = False, timeout: Seconds = None
    ) -> Steps[list[Document | None]]:
        """Each id's document, or None where the index has none."""
        request = retrieval_pb2.GetRequest(ids=check_ids(ids, vectors), vectors=vectors)
        reply = yield from self._read(self._retrieval.Get, request, timeout, [request])
        return wire.decode_documents(reply.documents)

    def count(
        self,
        filter: Mapping[str, Any] | None = None,
        *,
        min_generation: int = 0,
        timeout: Seconds = None,
    ) -> Steps[int]:
        """How many documents pass the filter."""
        spec = search_spec(1, filter=filter, min_generation=min_generation)
        request = retrieval_pb2.CountRequest(min_generation=spec.min_generation)
        request.filter_json = spec.scope.filter.json if spec.scope.filter else ""
        return (yield from self._read(self._retrieval.Count, request, timeout, [request])).count

    def scan_page(self, spec: ScanSpec, timeout: Seconds) -> Steps[Page]:
        request = wire.encode_scan(spec)
        parts = [] if spec.cursor else [request]
        return wire.decode_page(
            (yield from self._read(self._retrieval.Scan, request, timeout, parts))
        )

    def upsert(
        self, documents: Iterable[NewDocument], *, timeout: Seconds = None
    ) -> Steps[WriteResult]:
        """Adds or replaces all of the documents, or none. This client's later reads see them."""
        request = wire.encode_upsert(check_documents(documents))
        commits = bool(request.documents)
        return (yield from self._write(self._indexing.Upsert, request, timeout, commits))

    def update(
        self, patches: Iterable[Mapping[str, Any]], *, timeout: Seconds = None
    ) -> Steps[WriteResult]:
        """Merges each patch into the metadata of its id. A value of None removes its key."""
        request = wire.encode_update(check_patches(patches))
        commits = bool(request.patches)
        return (yield from self._write(self._indexing.Update, request, timeout, commits))

    def delete(
        self,
        ids: Iterable[str] | None = None,
        *,
        filter: Mapping[str, Any] | None = None,
        timeout: Seconds = None,
    ) -> Steps[WriteResult]:
        """Deletes those ids, or all documents that pass a filter. An unknown id is no error."""
        if isinstance(doomed := check_deletion(ids, filter), Filter):
            request = indexing_pb2.DeleteRequest(filter_json=doomed.json)
        else:
            request = indexing_pb2.DeleteRequest(ids=doomed)
        return (yield from self._write(self._indexing.Delete, request, timeout, bool(doomed)))

    def compact(self, *, drop_previous: bool = False, timeout: Seconds = None) -> Steps[Compaction]:
        """Merges small segments, drops deleted documents, and removes unneeded files."""
        request = admin_pb2.CompactRequest(drop_previous=drop_previous)
        return wire.decode_flat(Compaction, (yield self._admin.Compact, request, timeout))

    def set_defaults(
        self, defaults: Mapping[str, Any], *, timeout: Seconds = None
    ) -> Steps[Status]:
        """Stores the settings that searches use where they give none."""
        request = admin_pb2.SearchDefaults(**check_defaults(defaults))
        reply = yield from self._commit(self._admin.SetDefaults, request, timeout)
        return wire.decode_status(reply)

    def status(self, *, timeout: Seconds = None) -> Steps[Status]:
        """Describes the index and each replica of each shard."""
        return wire.decode_status((yield self._admin.Status, admin_pb2.StatusRequest(), timeout))

    def scale(
        self,
        shards: int | None = None,
        replicas: int | None = None,
        *,
        wait: Seconds = None,
        timeout: Seconds = None,
    ) -> Steps[Status]:
        """Returns when the new layout serves. `wait` is the seconds to wait for new nodes."""
        request = wire.encode_scale(shards, replicas, wait)
        return wire.decode_status((yield self._admin.Scale, request, timeout))

    def _read(
        self, method: Any, request: Any, timeout: Seconds, parts: Sequence[Any]
    ) -> Steps[Any]:
        """Raises each of `parts`' min_generation, so the read sees this client's last write."""
        written = self._written
        raised = [(part, part.min_generation) for part in parts if part.min_generation < written]
        for part, _ in raised:
            part.min_generation = written
        try:
            return (yield method, request, timeout)
        except InvalidArgument as error:
            if not raised or not str(error).startswith(f"min_generation is {written},"):
                raise
        _log.warning("the index was restored or replaced, and lacks generation %d", written)
        with self._lock:
            self._written = 0 if self._written == written else self._written
        for part, given in raised:
            part.min_generation = given
        return (yield method, request, timeout)

    def _write(
        self, method: Any, request: Any, timeout: Seconds, commits: bool
    ) -> Steps[WriteResult]:
        """Sends the ids of earlier writes that got no answer, so that they cannot commit later."""
        request.write_id = secrets.token_hex(8)
        with self._lock:
            request.abandoned_writes.extend(self._abandoned if commits else ())
        try:
            reply = yield from self._commit(method, request, timeout)
        except BaseException as error:  # which includes the GeneratorExit of an interrupted call
            if type(error) not in (InvalidArgument, Overloaded):  # the server's own refusals
                with self._lock:
                    self._abandoned.append(request.write_id)
            raise
        with self._lock:
            for write_id in set(request.abandoned_writes).intersection(self._abandoned):
                self._abandoned.remove(write_id)
        return wire.decode_flat(WriteResult, reply)

    def _commit(self, method: Any, request: Any, timeout: Seconds) -> Steps[Any]:
        """Makes a call that commits, and remembers the generation that it returns."""
        before = self._written
        reply = yield method, request, timeout
        with self._lock:
            # With no other write in between, a lower number means that the index was restored.
            if self._written == before or self._written < reply.generation:
                self._written = reply.generation
        return reply
