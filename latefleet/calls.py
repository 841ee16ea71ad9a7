"""Each client method as the calls that it makes, which a client then sends in its own way."""

import threading
from collections.abc import Generator, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from latefleet import wire
from latefleet.explanations import Verdict
from latefleet.requests import (
    MAX_BATCH_QUERIES,
    Query,
    check_ids,
    check_queries,
    check_query,
    check_query_maxlen,
    check_texts,
)
from latefleet.results import Compaction, Document, SearchResult, WriteResult
from latefleet.specs import SearchSpec, check_candidates, rerank_spec, search_spec
from latefleet.status import Status
from latefleet.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    indexing_pb2,
    indexing_pb2_grpc,
    retrieval_pb2,
    retrieval_pb2_grpc,
)
from latefleet.writes import NewDocument, check_defaults, check_documents

Result = TypeVar("Result")
Steps: TypeAlias = Generator[tuple[Any, Any], Any, Result]  # yields a method and its request


class Calls:
    def __init__(self, channel: Any) -> None:
        self._retrieval = retrieval_pb2_grpc.RetrievalStub(channel)
        self._indexing = indexing_pb2_grpc.IndexingStub(channel)
        self._admin = admin_pb2_grpc.AdminStub(channel)
        self._written = 0  # the generation of its last write, which any coordinator must show it
        self._noting = threading.Lock()

    def search(self, query: Query, k: int, options: Mapping[str, Any]) -> Steps[SearchResult]:
        request = wire.encode_search(check_query(query), self._spec(search_spec(k, **options)))
        return wire.decode_result((yield self._retrieval.Search, request), request.explain)

    def search_batch(
        self, queries: Iterable[Query], k: int, options: Mapping[str, Any]
    ) -> Steps[list[SearchResult]]:
        results: list[SearchResult] = []
        spec = self._spec(search_spec(k, **options))
        for batch in wire.encode_batches(check_queries(queries), spec):
            reply = yield self._retrieval.SearchBatch, batch
            results += (wire.decode_result(each, spec.explain) for each in reply.responses)
        return results

    def rerank(
        self,
        query: Query,
        ids: Iterable[str] | None,
        texts: Iterable[str] | None,
        k: int | None,
        options: Mapping[str, Any],
    ) -> Steps[SearchResult]:
        spec = self._spec(rerank_spec(k, **options))
        request = wire.encode_rerank(check_query(query), check_candidates(ids, texts), spec)
        return wire.decode_result((yield self._retrieval.Rerank, request), spec.explain)

    def why(self, query: Query, id_: str, k: int, options: Mapping[str, Any]) -> Steps[Verdict]:
        search = wire.encode_search(check_query(query), self._spec(search_spec(k, **options)))
        request = retrieval_pb2.WhyRequest(search=search, id=check_ids([id_])[0])
        return wire.decode_verdict((yield self._retrieval.Why, request))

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
        checked, least = check_ids(ids, vectors), self._written
        request = retrieval_pb2.GetRequest(ids=checked, vectors=vectors, min_generation=least)
        return wire.decode_documents((yield self._retrieval.Get, request).documents)

    def upsert(self, documents: Iterable[NewDocument]) -> Steps[WriteResult]:
        reply = yield self._indexing.Upsert, wire.encode_upsert(check_documents(documents))
        return wire.decode_flat(WriteResult, self._noted(reply))

    def delete(self, ids: Iterable[str]) -> Steps[WriteResult]:
        reply = yield self._indexing.Delete, indexing_pb2.DeleteRequest(ids=check_ids(ids))
        return wire.decode_flat(WriteResult, self._noted(reply))

    def compact(self, drop_previous: bool) -> Steps[Compaction]:
        request = admin_pb2.CompactRequest(drop_previous=drop_previous)
        return wire.decode_flat(Compaction, (yield self._admin.Compact, request))

    def set_defaults(self, defaults: Mapping[str, Any]) -> Steps[Status]:
        request = admin_pb2.SearchDefaults(**check_defaults(defaults))
        return wire.decode_status(self._noted((yield self._admin.SetDefaults, request)))

    def status(self) -> Steps[Status]:
        return wire.decode_status((yield self._admin.Status, admin_pb2.StatusRequest()))

    def scale(self, shards: int | None, replicas: int | None, wait: float | None) -> Steps[Status]:
        request = wire.encode_scale(shards, replicas, wait)
        return wire.decode_status((yield self._admin.Scale, request))

    def _spec(self, spec: SearchSpec) -> SearchSpec:
        least = self._written
        return spec._replace(min_generation=least) if least > spec.min_generation else spec

    def _noted(self, reply: Any) -> Any:
        with self._noting:
            self._written = max(self._written, reply.generation)
        return reply
