"""Converts between the package's types and protobuf messages."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from latefleet.errors import InvalidArgument
from latefleet.requests import MAX_BATCH_QUERIES, CheckedQuery, check_query_maxlen, check_scale
from latefleet.results import Document, Hit, RetrievalTrace, SearchResult, ShardResult
from latefleet.settings import MAX_K, SearchSettings
from latefleet.status import ShardStatus, Status
from latefleet.transport import MAX_REQUEST_BYTES
from latefleet.v1 import admin_pb2, retrieval_pb2, shard_pb2

# Fields have the same names on both sides, so a new one needs no code here.
_SETTINGS = tuple(field.name for field in fields(SearchSettings))
_TRACE_VALUES = tuple(f.name for f in fields(RetrievalTrace) if f.name not in ("stages", "shards"))
_FLOAT32 = np.dtype("<f4")


def encode_search(
    query: CheckedQuery, settings: SearchSettings, query_maxlen: int | None = None
) -> retrieval_pb2.SearchRequest:
    check_query_maxlen(query_maxlen)
    given = {name: getattr(settings, name) for name in _SETTINGS}
    request = retrieval_pb2.SearchRequest(**given, query_maxlen=query_maxlen)
    if isinstance(query, str):
        request.query = query
    else:
        fill_vectors(request.vectors, query)
    return request


def fill_vectors(message: retrieval_pb2.TokenVectors, vectors: np.ndarray) -> None:
    message.dim = vectors.shape[1]
    message.data = vectors.astype(_FLOAT32, copy=False).tobytes()


def encode_batches(
    queries: Sequence[CheckedQuery], settings: SearchSettings, query_maxlen: int | None
) -> Iterable[retrieval_pb2.SearchBatchRequest]:
    """As many calls as a server's limits need."""
    largest = max(
        (q.nbytes if isinstance(q, np.ndarray) else 4 * len(q) for q in queries), default=1
    )
    size = max(1, min(MAX_BATCH_QUERIES, MAX_K // settings.k, MAX_REQUEST_BYTES // 2 // largest))
    for start in range(0, len(queries), size):
        batch = queries[start : start + size]
        yield retrieval_pb2.SearchBatchRequest(
            requests=[encode_search(query, settings, query_maxlen) for query in batch]
        )


def decode_settings(request: retrieval_pb2.SearchRequest) -> SearchSettings:
    given: Any = request
    return SearchSettings(**{n: getattr(given, n) for n in _SETTINGS if given.HasField(n)})


def decode_query_maxlen(request: retrieval_pb2.SearchRequest) -> int | None:
    return request.query_maxlen if request.HasField("query_maxlen") else None


def decode_query(request: retrieval_pb2.SearchRequest) -> str | np.ndarray:
    return decode_vectors(request.vectors) if request.HasField("vectors") else request.query


def decode_vectors(vectors: retrieval_pb2.TokenVectors) -> np.ndarray:
    data = vectors.data
    if vectors.values:
        if data:
            raise InvalidArgument("vectors has both data and values; give one of them")
        data = np.array(vectors.values, _FLOAT32).tobytes()
    if not vectors.dim:
        raise InvalidArgument("vectors.dim is missing; give the length of one query vector")
    if len(data) % (vectors.dim * _FLOAT32.itemsize):
        raise InvalidArgument(
            f"vectors holds {len(data) / _FLOAT32.itemsize:.10g} float32 numbers, "
            f"which is not a multiple of its dim, {vectors.dim}"
        )
    # A copy, because numba compiles its kernels again for read-only arrays.
    return np.frombuffer(data, _FLOAT32).astype(np.float32).reshape(-1, vectors.dim)


def encode_result(result: SearchResult) -> retrieval_pb2.SearchResponse:
    response = retrieval_pb2.SearchResponse(
        generation=result.generation,
        missing_shards=result.missing_shards,
        request_id=result.request_id,
    )
    add = response.hits.add
    for hit in result.hits:
        add(id=hit.id, score=hit.score, text=hit.text, metadata_json=_dump(hit.metadata))
    _fill_trace(response.trace, result.trace)
    return response


def decode_result(response: retrieval_pb2.SearchResponse) -> SearchResult:
    hits = [Hit(hit.id, hit.score, hit.text, _load(hit.metadata_json)) for hit in response.hits]
    trace, missing = _decode_trace(response.trace), response.missing_shards[:]
    return SearchResult(hits, trace, response.generation, missing, response.request_id)


def encode_shard_results(results: Iterable[ShardResult]) -> shard_pb2.ShardReply:
    reply = shard_pb2.ShardReply()
    for result in results:
        message = reply.results.add(ids=result.ids, scores=result.scores, margin=result.margin)
        _fill_trace(message.trace, result.trace)
        if result.documents:
            message.documents.extend(encode_documents(result.ids, result.documents))
    return reply


def decode_shard_results(reply: shard_pb2.ShardReply) -> list[ShardResult]:
    return [
        ShardResult(
            result.ids[:],
            result.scores[:],
            _decode_trace(result.trace),
            result.margin if result.HasField("margin") else None,
            decode_documents(result.documents),
        )
        for result in reply.results
    ]


def encode_documents(
    ids: Iterable[str], documents: Iterable[Document | None]
) -> list[retrieval_pb2.Document]:
    return [
        retrieval_pb2.Document(id=identifier)
        if document is None
        else retrieval_pb2.Document(
            id=identifier, found=True, text=document.text, metadata_json=_dump(document.metadata)
        )
        for identifier, document in zip(ids, documents, strict=True)
    ]


def decode_documents(messages: Iterable[retrieval_pb2.Document]) -> list[Document | None]:
    return [
        Document(message.id, message.text, _load(message.metadata_json)) if message.found else None
        for message in messages
    ]


def encode_scale(
    shards: int | None, replicas: int | None, wait: float | None
) -> admin_pb2.ScaleRequest:
    check_scale(shards, replicas, wait)
    return admin_pb2.ScaleRequest(shards=shards, replicas=replicas, wait_seconds=wait)


def encode_status(status: Status) -> admin_pb2.StatusResponse:
    return admin_pb2.StatusResponse(**asdict(status))


def decode_status(response: admin_pb2.StatusResponse) -> Status:
    values = {field.name: getattr(response, field.name) for field in fields(Status)}
    values["shards"] = tuple(map(decode_shard_status, response.shards))
    return Status(**values)


def encode_shard_status(status: ShardStatus) -> admin_pb2.ShardStatus:
    return admin_pb2.ShardStatus(**asdict(status))


def decode_shard_status(message: admin_pb2.ShardStatus) -> ShardStatus:
    return ShardStatus(*[getattr(message, field.name) for field in fields(ShardStatus)])


def _fill_trace(message: retrieval_pb2.RetrievalTrace, trace: RetrievalTrace) -> None:
    for name in _TRACE_VALUES:
        setattr(message, name, getattr(trace, name))
    add = message.stages.add
    for name, ms in trace.stages.items():
        add(name=name, ms=ms)
    for shard in trace.shards:
        _fill_trace(message.shards.add(), shard)


def _decode_trace(message: retrieval_pb2.RetrievalTrace) -> RetrievalTrace:
    return RetrievalTrace(
        **{name: getattr(message, name) for name in _TRACE_VALUES},
        stages={stage.name: stage.ms for stage in message.stages},
        shards=[_decode_trace(shard) for shard in message.shards],
    )


def _dump(metadata: dict[str, Any]) -> str:
    return json.dumps(metadata) if metadata else ""


def _load(metadata_json: str) -> dict[str, Any]:
    return json.loads(metadata_json) if metadata_json else {}
