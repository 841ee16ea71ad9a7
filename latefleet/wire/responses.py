"""Converts hits, traces and verdicts, from a coordinator or from a shard."""

from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

from latefleet.api.explanations import Match, Verdict
from latefleet.api.results import Hit, RetrievalTrace, SearchResult, ShardResult
from latefleet.v1 import retrieval_pb2, shard_pb2
from latefleet.wire.documents import decode_document, dump_metadata, fill_document, load_metadata

_TRACE_VALUES = tuple(f.name for f in fields(RetrievalTrace) if f.name not in ("stages", "shards"))
_MATCH_VALUES = tuple(field.name for field in fields(Match))


def encode_result(result: SearchResult) -> retrieval_pb2.SearchResponse:
    response = retrieval_pb2.SearchResponse(
        generation=result.generation,
        missing_shards=result.missing_shards,
        request_id=result.request_id,
        unknown_ids=result.unknown_ids,
        warnings=result.warnings,
    )
    add = response.hits.add
    for hit in result.hits:
        message = add(
            id=hit.id, score=hit.score, text=hit.text, metadata_json=dump_metadata(hit.metadata)
        )
        for match in hit.matches:
            message.matches.add(**{name: getattr(match, name) for name in _MATCH_VALUES})
    _fill_trace(response.trace, result.trace)
    return response


def decode_result(response: retrieval_pb2.SearchResponse, explain: bool = False) -> SearchResult:
    hits = [
        Hit(hit.id, hit.score, hit.text, load_metadata(hit.metadata_json)) for hit in response.hits
    ]
    if explain:
        for hit, message in zip(hits, response.hits, strict=True):
            hit.matches = [Match(**_values(match)) for match in message.matches]
    trace, missing = _decode_trace(response.trace), response.missing_shards[:]
    notes = response.unknown_ids[:], response.warnings[:]
    return SearchResult(hits, trace, response.generation, missing, response.request_id, *notes)


def encode_verdict(verdict: Verdict) -> retrieval_pb2.Verdict:
    values = asdict(verdict)
    return retrieval_pb2.Verdict(fix_json=dump_metadata(values.pop("fix")), **values)


def decode_verdict(message: retrieval_pb2.Verdict) -> Verdict:
    values = _values(message)
    return Verdict(fix=load_metadata(values.pop("fix_json")), **values)


def _values(message: Any) -> dict[str, Any]:
    """Returns the message's fields by name, with None for an absent optional field."""
    return {
        name: None if field.has_presence and not message.HasField(name) else getattr(message, name)
        for name, field in message.DESCRIPTOR.fields_by_name.items()
    }


def encode_shard_results(results: Iterable[ShardResult]) -> shard_pb2.ShardReply:
    reply = shard_pb2.ShardReply()
    for result in results:
        message = reply.results.add(ids=result.ids, scores=result.scores, margin=result.margin)
        _fill_trace(message.trace, result.trace)
        message.last_stage = result.last_stage
        message.sizes.extend(result.sizes)
        for document in result.documents:
            fill_document(message.documents.add(), document)
        if result.field_types:
            message.known_fields.extend(result.known_fields)
            for name, types in result.field_types.items():
                message.field_types[name].values.extend(types)
    return reply


def decode_shard_results(reply: shard_pb2.ShardReply) -> list[ShardResult]:
    return [
        ShardResult(
            result.ids[:],
            result.scores[:],
            _decode_trace(result.trace),
            result.margin if result.HasField("margin") else None,
            result.sizes[:],
            [*map(decode_document, result.documents)],
            {name: types.values for name, types in result.field_types.items()},
            result.known_fields,
            result.last_stage,
        )
        for result in reply.results
    ]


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
