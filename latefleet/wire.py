"""Converts between the package's types and protobuf messages."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any, TypeVar

import numpy as np

from latefleet.errors import InvalidArgument
from latefleet.explanations import Match, Verdict
from latefleet.filters import parse_filter
from latefleet.requests import (
    MAX_BATCH_QUERIES,
    MAX_EXPLAINED,
    Candidates,
    CheckedQuery,
    SearchSpec,
    check_candidates,
    check_scale,
    search_spec,
)
from latefleet.results import Document, Hit, RetrievalTrace, SearchResult, ShardResult
from latefleet.settings import MAX_K, SearchSettings
from latefleet.status import ShardStatus, Status
from latefleet.transport import MAX_REQUEST_BYTES
from latefleet.v1 import admin_pb2, indexing_pb2, retrieval_pb2, shard_pb2

# Fields have the same names on both sides, so a new one needs no code here.
_SETTINGS = tuple(field.name for field in fields(SearchSettings))
_TRACE_VALUES = tuple(f.name for f in fields(RetrievalTrace) if f.name not in ("stages", "shards"))
_MATCH_VALUES = tuple(field.name for field in fields(Match))
_FLOAT32 = np.dtype("<f4")
_RESULT_OPTIONS = ("query_maxlen", "normalize", "min_generation", "explain")
_OPTIONS = frozenset({*_SETTINGS, *_RESULT_OPTIONS, "use_defaults"})

Asking = retrieval_pb2.SearchRequest | retrieval_pb2.RerankRequest
Flat = TypeVar("Flat")


def encode_search(query: CheckedQuery | None, spec: SearchSpec) -> retrieval_pb2.SearchRequest:
    request = retrieval_pb2.SearchRequest(**{n: getattr(spec.settings, n) for n in _SETTINGS})
    if not spec.use_defaults:
        request.use_defaults = False
    if spec.scope.filter is not None:
        request.filter_json = spec.scope.filter.json
    if spec.scope.ids is not None:
        request.ids.CopyFrom(retrieval_pb2.Strings(values=spec.scope.ids))
    _fill_asking(request, query, spec)
    return request


def encode_rerank(
    query: CheckedQuery, given: Candidates, spec: SearchSpec
) -> retrieval_pb2.RerankRequest:
    request = retrieval_pb2.RerankRequest(ids=given.ids, texts=given.texts, k=spec.settings.k)
    _fill_asking(request, query, spec)
    return request


def _fill_asking(request: Asking, query: CheckedQuery | None, spec: SearchSpec) -> None:
    request.normalize, request.min_generation = spec.normalize, spec.min_generation
    request.explain = spec.explain
    if spec.query_maxlen is not None:
        request.query_maxlen = spec.query_maxlen
    if spec.fields is not None:
        request.fields.CopyFrom(retrieval_pb2.Strings(values=spec.fields))
    if isinstance(query, str):
        request.query = query
    elif query is not None:
        fill_vectors(request.vectors, query)


def fill_vectors(message: retrieval_pb2.TokenVectors, vectors: np.ndarray) -> None:
    message.dim = vectors.shape[1]
    message.data = vectors.astype(_FLOAT32, copy=False).tobytes()


def encode_batches(
    queries: Sequence[CheckedQuery], spec: SearchSpec
) -> Iterable[retrieval_pb2.SearchBatchRequest]:
    """As many calls as a server's limits need."""
    largest = max(
        (q.nbytes if isinstance(q, np.ndarray) else 4 * len(q) for q in queries), default=1
    )
    largest += encode_search(None, spec).ByteSize()
    by_hits = (MAX_EXPLAINED if spec.explain else MAX_K) // spec.settings.k
    size = max(1, min(MAX_BATCH_QUERIES, by_hits, MAX_REQUEST_BYTES // 2 // largest))
    for start in range(0, len(queries), size):
        batch = queries[start : start + size]
        yield retrieval_pb2.SearchBatchRequest(
            requests=[encode_search(query, spec) for query in batch]
        )


def decode_spec(request: Asking) -> SearchSpec:
    is_search = isinstance(request, retrieval_pb2.SearchRequest)
    given: dict[str, Any] = {"k": 10 if is_search else MAX_K}
    for field, value in request.ListFields():
        if (name := field.name) in _OPTIONS:
            given[name] = value
        elif name == "fields" or (name == "ids" and is_search):
            given[name] = value.values
        elif name == "filter_json":
            given["filter"] = parse_filter(value)
    return search_spec(**given)


def decode_candidates(request: retrieval_pb2.RerankRequest) -> Candidates:
    """With neither, the list of ids is empty."""
    ids = request.ids if request.ids or not request.texts else None
    return check_candidates(ids, request.texts or None)


def decode_query(request: Asking) -> str | np.ndarray:
    return decode_vectors(request.vectors) if request.HasField("vectors") else request.query


def decode_vectors(vectors: retrieval_pb2.TokenVectors) -> np.ndarray:
    data = vectors.data
    if vectors.values:
        if data:
            raise InvalidArgument("vectors has both data and values; give one of them")
        data = np.array(vectors.values, _FLOAT32).tobytes()
    if not vectors.dim:
        raise InvalidArgument("vectors.dim is missing; give the length of one vector")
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
        unknown_ids=result.unknown_ids,
    )
    add = response.hits.add
    for hit in result.hits:
        message = add(id=hit.id, score=hit.score, text=hit.text, metadata_json=_dump(hit.metadata))
        for match in hit.matches:
            message.matches.add(**{name: getattr(match, name) for name in _MATCH_VALUES})
    _fill_trace(response.trace, result.trace)
    return response


def decode_result(response: retrieval_pb2.SearchResponse, explain: bool = False) -> SearchResult:
    hits = [Hit(hit.id, hit.score, hit.text, _load(hit.metadata_json)) for hit in response.hits]
    if explain:
        for hit, message in zip(hits, response.hits, strict=True):
            hit.matches = [Match(**_values(match)) for match in message.matches]
    trace, missing = _decode_trace(response.trace), response.missing_shards[:]
    unknown = response.unknown_ids[:]
    return SearchResult(hits, trace, response.generation, missing, response.request_id, unknown)


def encode_verdict(verdict: Verdict) -> retrieval_pb2.Verdict:
    values = asdict(verdict)
    return retrieval_pb2.Verdict(fix_json=_dump(values.pop("fix")), **values)


def decode_verdict(message: retrieval_pb2.Verdict) -> Verdict:
    values = _values(message)
    return Verdict(fix=_load(values.pop("fix_json")), **values)


def _values(message: Any) -> dict[str, Any]:
    """None for an optional field that is absent."""
    return {
        name: None if field.has_presence and not message.HasField(name) else getattr(message, name)
        for name, field in message.DESCRIPTOR.fields_by_name.items()
    }


def encode_shard_results(results: Iterable[ShardResult]) -> shard_pb2.ShardReply:
    reply = shard_pb2.ShardReply()
    for result in results:
        message = reply.results.add(ids=result.ids, scores=result.scores, margin=result.margin)
        _fill_trace(message.trace, result.trace)
        message.absent_fields.extend(result.absent_fields)
        message.last_stage = result.last_stage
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
            result.absent_fields,
            result.last_stage,
        )
        for result in reply.results
    ]


def encode_documents(
    ids: Iterable[str], documents: Iterable[Document | None]
) -> list[retrieval_pb2.Document]:
    return [
        retrieval_pb2.Document(id=identifier)
        if document is None
        else _filled(retrieval_pb2.Document(found=True), document)
        for identifier, document in zip(ids, documents, strict=True)
    ]


def decode_documents(messages: Iterable[retrieval_pb2.Document]) -> list[Document | None]:
    return [
        Document(each.id, each.text, _load(each.metadata_json), _vectors_of(each))
        if each.found
        else None
        for each in messages
    ]


def encode_upsert(documents: Iterable[Document]) -> indexing_pb2.UpsertRequest:
    request = indexing_pb2.UpsertRequest()
    for document in documents:
        _filled(request.documents.add(), document)
    return request


def decode_upsert(request: indexing_pb2.UpsertRequest) -> list[dict[str, Any]]:
    documents = []
    for position, each in enumerate(request.documents):
        where = f"document {position} of the batch"
        try:
            metadata, vectors = _load(each.metadata_json), _vectors_of(each)
        except InvalidArgument as error:
            raise InvalidArgument(f"{where}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{where}: metadata_json is not valid JSON: {error}") from None
        text = each.text if each.HasField("text") else None
        documents.append({"id": each.id, "text": text, "metadata": metadata, "vectors": vectors})
    return documents


def _filled(message: Any, document: Document) -> Any:
    message.id, message.text = document.id, document.text
    if document.metadata:
        message.metadata_json = _dump(document.metadata)
    if document.vectors is not None:
        fill_vectors(message.vectors, document.vectors)
    return message


def _vectors_of(message: retrieval_pb2.Document | indexing_pb2.NewDocument) -> np.ndarray | None:
    return decode_vectors(message.vectors) if message.HasField("vectors") else None


def decode_flat(kind: type[Flat], message: Any) -> Flat:
    """A dataclass whose fields are all scalars of the message."""
    return kind(*[getattr(message, field.name) for field in fields(kind)])  # type: ignore[arg-type]


def given_fields(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def encode_scale(
    shards: int | None, replicas: int | None, wait: float | None
) -> admin_pb2.ScaleRequest:
    check_scale(shards, replicas, wait)
    return admin_pb2.ScaleRequest(shards=shards, replicas=replicas, wait_seconds=wait)


def encode_status(status: Status) -> admin_pb2.StatusResponse:
    return admin_pb2.StatusResponse(**asdict(status))


def decode_status(response: admin_pb2.StatusResponse) -> Status:
    values = {field.name: getattr(response, field.name) for field in fields(Status)}
    values["shards"] = tuple(decode_flat(ShardStatus, each) for each in response.shards)
    values["search_defaults"] = given_fields(response.search_defaults)
    return Status(**values)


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
