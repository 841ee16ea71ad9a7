"""Converts search and rerank requests."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter, parse_filter
from latefleet.api.requests import MAX_BATCH_QUERIES, CheckedQuery
from latefleet.api.settings import MAX_K, SETTING_DEFAULTS
from latefleet.api.specs import (
    DEFAULTS,
    MAX_EXPLAINED,
    OPTIONS,
    Candidates,
    SearchSpec,
    check_candidates,
    search_spec,
)
from latefleet.v1 import retrieval_pb2
from latefleet.wire.documents import decode_vectors, fill_vectors
from latefleet.wire.transport import MAX_REQUEST_BYTES

QueryRequest = retrieval_pb2.SearchRequest | retrieval_pb2.RerankRequest
# An option has the same name as its proto field, so a new scalar one needs no code here.
_SCALARS = {name for name, (_, option) in OPTIONS.items() if not option.accepts}
_SPEC_DEFAULTS = {name: DEFAULTS[name] for name in SearchSpec._fields if name in _SCALARS}
_SHAREABLE = {"k", *_SCALARS}
_shared_spec = lru_cache(maxsize=256)(search_spec)


def encode_search(query: CheckedQuery | None, spec: SearchSpec) -> retrieval_pb2.SearchRequest:
    request = retrieval_pb2.SearchRequest()
    if spec.scope.ids is not None:
        request.ids.CopyFrom(retrieval_pb2.Strings(values=spec.scope.ids))
    _fill_request(request, query, spec)
    return request


def encode_rerank(
    query: CheckedQuery, given: Candidates, spec: SearchSpec
) -> retrieval_pb2.RerankRequest:
    request = retrieval_pb2.RerankRequest(ids=given.ids, texts=given.texts)
    _fill_request(request, query, spec)
    return request


def _fill_request(request: QueryRequest, query: CheckedQuery | None, spec: SearchSpec) -> None:
    """An option at its default is not sent, so an older server need not know it."""
    request.k = spec.settings.k
    for record, defaults in ((spec.settings, SETTING_DEFAULTS), (spec, _SPEC_DEFAULTS)):
        for name, default in defaults.items():
            if (value := getattr(record, name)) is not default:
                setattr(request, name, value)
    if spec.scope.filter is not None:
        request.filter_json = spec.scope.filter.json
    if spec.fields is not None:
        request.fields.CopyFrom(retrieval_pb2.Strings(values=spec.fields))
    if isinstance(query, str):
        request.query = query
    elif query is not None:
        fill_vectors(request.vectors, query)


def encode_batch(
    queries: Sequence[CheckedQuery], spec: SearchSpec
) -> retrieval_pb2.SearchBatchRequest:
    """Encodes as many of the first queries as one request may hold."""
    largest = max(q.nbytes if isinstance(q, np.ndarray) else 4 * len(q) for q in queries)
    largest += encode_search(None, spec).ByteSize()
    by_hits = min(MAX_K // spec.depth, MAX_EXPLAINED // spec.settings.k if spec.explain else MAX_K)
    size = max(1, min(MAX_BATCH_QUERIES, by_hits, MAX_REQUEST_BYTES // 2 // largest))
    requests = [encode_search(query, spec) for query in queries[:size]]
    return retrieval_pb2.SearchBatchRequest(requests=requests, allow_fewer=True)


def refuse_unknown(request: Any) -> None:
    """protobuf would drop a newer client's option."""
    if unknown := UnknownFieldSet(request):
        raise InvalidArgument(
            f"this server does not know field {unknown[0].field_number} of "
            f"{request.DESCRIPTOR.name}; leave that option out, or upgrade the server"
        )


def decode_filter(request: Any) -> Filter | None:
    return parse_filter(request.filter_json) if request.filter_json else None


def decode_spec(request: QueryRequest) -> SearchSpec:
    refuse_unknown(request)
    is_search = isinstance(request, retrieval_pb2.SearchRequest)
    given: dict[str, Any] = {"k": 10 if is_search else MAX_K}
    for field, value in request.ListFields():
        if (name := field.name) in _SCALARS or name == "k":
            given[name] = value
        elif name == "fields" or (name == "ids" and is_search):
            given[name] = value.values
        elif name == "filter_json":
            given["filter"] = parse_filter(value)
    # Most requests have the same few scalars, and so share a spec.
    return (_shared_spec if given.keys() <= _SHAREABLE else search_spec)(**given)


def decode_candidates(request: retrieval_pb2.RerankRequest) -> Candidates:
    """A request with neither ids nor texts counts as an empty list of ids."""
    ids = request.ids if request.ids or not request.texts else None
    return check_candidates(ids, request.texts or None)


def decode_query(request: QueryRequest) -> str | np.ndarray:
    return decode_vectors(request.vectors) if request.HasField("vectors") else request.query
