"""Each client method as the calls that it makes, which a client then sends in its own way."""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from latefleet import wire
from latefleet.api.errors import InvalidArgument, Overloaded
from latefleet.api.explanations import Verdict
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
from latefleet.api.specs import check_candidates, rerank_spec, search_spec
from latefleet.api.status import Status
from latefleet.api.writes import MAX_ABANDONED_WRITES, NewDocument, check_defaults, check_documents
from latefleet.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    indexing_pb2,
    indexing_pb2_grpc,
    retrieval_pb2,
    retrieval_pb2_grpc,
)

Result = TypeVar("Result")
# Yields a method and its request, and is sent the reply or thrown the error.
Steps: TypeAlias = Generator[tuple[Any, Any], Any, Result]

_log = logging.getLogger(__name__)


class Calls:
    def __init__(self, channel: Any) -> None:
        self._retrieval = retrieval_pb2_grpc.RetrievalStub(channel)
        self._indexing = indexing_pb2_grpc.IndexingStub(channel)
        self._admin = admin_pb2_grpc.AdminStub(channel)
        self._written = 0  # the generation of its last write, which any coordinator must show it
        self._abandoned: deque[str] = deque(maxlen=MAX_ABANDONED_WRITES)  # ids of writes
        self._noting = threading.Lock()

    def search(self, query: Query, k: int, options: Mapping[str, Any]) -> Steps[SearchResult]:
        request = wire.encode_search(check_query(query), search_spec(k, **options))
        reply = yield from self._read(self._retrieval.Search, request, [request])
        return wire.decode_result(reply, request.explain)

    def search_batch(
        self, queries: Iterable[Query], k: int, options: Mapping[str, Any]
    ) -> Steps[list[SearchResult]]:
        results: list[SearchResult] = []
        spec = search_spec(k, **options)
        checked, most = check_queries(queries), MAX_BATCH_QUERIES
        while rest := checked[len(results) : len(results) + most]:
            batch = wire.encode_batch(rest, spec)
            reply = yield from self._read(self._retrieval.SearchBatch, batch, batch.requests)
            results += (wire.decode_result(each, spec.explain) for each in reply.responses)
            most = 2 * len(reply.responses)  # a server searches all, and answers those that fit
        return results

    def rerank(
        self,
        query: Query,
        ids: Iterable[str] | None,
        texts: Iterable[str] | None,
        k: int | None,
        options: Mapping[str, Any],
    ) -> Steps[SearchResult]:
        spec = rerank_spec(k, **options)
        request = wire.encode_rerank(check_query(query), check_candidates(ids, texts), spec)
        reply = yield from self._read(self._retrieval.Rerank, request, [request])
        return wire.decode_result(reply, spec.explain)

    def why(self, query: Query, id_: str, k: int, options: Mapping[str, Any]) -> Steps[Verdict]:
        search = wire.encode_search(check_query(query), search_spec(k, **options))
        request = retrieval_pb2.WhyRequest(search=search, id=check_ids([id_])[0])
        reply = yield from self._read(self._retrieval.Why, request, [request.search])
        return wire.decode_verdict(reply)

    def encode(self, queries: Iterable[str], query_maxlen: int | None) -> Steps[list[np.ndarray]]:
        check_query_maxlen(query_maxlen)
        texts = check_texts(queries)
        encoded: list[np.ndarray] = []
        for start in range(0, len(texts), MAX_BATCH_QUERIES):
            batch = map(str, texts[start : start + MAX_BATCH_QUERIES])
            request = retrieval_pb2.EncodeRequest(queries=batch, query_maxlen=query_maxlen)
            encoded += map(wire.decode_vectors, (yield self._retrieval.Encode, request).vectors)
        return encoded

    def get(self, ids: Iterable[str], vectors: bool) -> Steps[list[Document | None]]:
        request = retrieval_pb2.GetRequest(ids=check_ids(ids, vectors), vectors=vectors)
        reply = yield from self._read(self._retrieval.Get, request, [request])
        return wire.decode_documents(reply.documents)

    def upsert(self, documents: Iterable[NewDocument]) -> Steps[WriteResult]:
        request = wire.encode_upsert(check_documents(documents))
        return (yield from self._write(self._indexing.Upsert, request, bool(request.documents)))

    def delete(self, ids: Iterable[str]) -> Steps[WriteResult]:
        request = indexing_pb2.DeleteRequest(ids=check_ids(ids))
        return (yield from self._write(self._indexing.Delete, request, bool(request.ids)))

    def compact(self, drop_previous: bool) -> Steps[Compaction]:
        request = admin_pb2.CompactRequest(drop_previous=drop_previous)
        return wire.decode_flat(Compaction, (yield self._admin.Compact, request))

    def set_defaults(self, defaults: Mapping[str, Any]) -> Steps[Status]:
        request = admin_pb2.SearchDefaults(**check_defaults(defaults))
        return wire.decode_status((yield from self._change(self._admin.SetDefaults, request)))

    def status(self) -> Steps[Status]:
        return wire.decode_status((yield self._admin.Status, admin_pb2.StatusRequest()))

    def scale(self, shards: int | None, replicas: int | None, wait: float | None) -> Steps[Status]:
        request = wire.encode_scale(shards, replicas, wait)
        return wire.decode_status((yield self._admin.Scale, request))

    def _read(self, method: Any, request: Any, parts: Sequence[Any]) -> Steps[Any]:
        """Sees this client's last write. `parts` are the messages that take a min_generation."""
        written = self._written
        raised = [(part, part.min_generation) for part in parts if part.min_generation < written]
        for part, _ in raised:
            part.min_generation = written
        try:
            return (yield method, request)
        except InvalidArgument as error:
            if not raised or not str(error).startswith(f"min_generation is {written},"):
                raise
        _log.warning("the index was restored or replaced, and lacks generation %d", written)
        with self._noting:
            self._written = 0 if self._written == written else self._written
        for part, given in raised:
            part.min_generation = given
        return (yield method, request)

    def _write(self, method: Any, request: Any, commits: bool) -> Steps[WriteResult]:
        """Names the writes that got no answer, which the index then refuses if they come late."""
        request.write_id = secrets.token_hex(8)
        with self._noting:
            request.abandoned_writes.extend(self._abandoned if commits else ())
        try:
            reply = yield from self._change(method, request)
        except (InvalidArgument, Overloaded):
            raise
        except BaseException:  # which includes the GeneratorExit of an interrupted call
            with self._noting:
                self._abandoned.append(request.write_id)
            raise
        with self._noting:
            for write_id in set(request.abandoned_writes).intersection(self._abandoned):
                self._abandoned.remove(write_id)
        return wire.decode_flat(WriteResult, reply)

    def _change(self, method: Any, request: Any) -> Steps[Any]:
        before = self._written
        reply = yield method, request
        with self._noting:
            # With no other write in between, a lower number means that the index was restored.
            if self._written == before or self._written < reply.generation:
                self._written = reply.generation
        return reply
