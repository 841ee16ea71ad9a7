"""Converts a coordinator's responses: hits, traces and verdicts."""

from dataclasses import asdict, fields
from operator import attrgetter
from typing import Any

from latefleet.api.explanations import Match, Verdict
from latefleet.api.results import Hit, Passage, RetrievalTrace, SearchResult
from latefleet.v1 import retrieval_pb2
from latefleet.wire.documents import dump_metadata, load_metadata

_TRACE_VALUES = tuple(f.name for f in fields(RetrievalTrace) if f.name not in ("stages", "shards"))
_trace_values = attrgetter(*_TRACE_VALUES)


def decode_result(response: retrieval_pb2.SearchResponse, explain: bool = False) -> SearchResult:
    hits = list(map(_hit, response.hits))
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


def _hit(hit: retrieval_pb2.Hit) -> Hit:
    text, passage = hit.text, None
    if hit.HasField("passage"):
        sent = hit.passage
        passage = Passage(sent.text or text[sent.start : sent.end], sent.start, sent.end)
    return Hit(hit.id, hit.score, text, load_metadata(hit.metadata_json), [], passage)


def _values(message: Any) -> dict[str, Any]:
    """Returns the message's fields by name, with None for an absent optional field."""
    return {
        name: None if field.has_presence and not message.HasField(name) else getattr(message, name)
        for name, field in message.DESCRIPTOR.fields_by_name.items()
    }


def _decode_trace(message: retrieval_pb2.RetrievalTrace) -> RetrievalTrace:
    return RetrievalTrace(  # type: ignore[misc]
        *_trace_values(message),
        stages={stage.name: stage.ms for stage in message.stages},
        shards=[_decode_trace(shard) for shard in message.shards],
    )
