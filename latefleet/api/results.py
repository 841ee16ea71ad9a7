"""What searches, lookups and writes return. They are not frozen, as that slows creation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from latefleet.api.explanations import Match


@dataclass(slots=True)
class Document:
    id: str
    text: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    vectors: Any = field(default=None, compare=False, repr=False)  # [tokens, dim], or None


@dataclass(slots=True)
class Hit:
    id: str
    score: float
    text: str
    metadata: dict[str, Any]
    matches: list[Match] = field(default_factory=list)  # only with `explain`


@dataclass(slots=True)
class RetrievalTrace:
    """What one search did, on one shard or summed over all of them."""

    query_tokens: int = 0
    cells_probed: int = 0
    token_hits: int = 0
    candidate_docs: int = 0
    pruned_docs_kept: int = 0
    rescored_docs: int = 0
    vectors_rescored: int = 0
    bytes_read: int = 0
    budget_reached: bool = False  # max_vectors left a selected document unscored
    latency_ms: float = 0.0
    stages: dict[str, float] = field(default_factory=dict)  # milliseconds, in order
    shards: list["RetrievalTrace"] = field(default_factory=list)


TRACE_COUNTERS = tuple(each.name for each in fields(RetrievalTrace) if each.type is int)


def add_traces(first: RetrievalTrace | None, second: RetrievalTrace) -> RetrievalTrace:
    """The trace of doing one search and then another."""
    if first is None:
        return second
    both = RetrievalTrace(second.query_tokens)
    for trace in (first, second):
        add_counters(both, trace)
        both.latency_ms += trace.latency_ms
        for stage, ms in trace.stages.items():
            both.stages[stage] = both.stages.get(stage, 0.0) + ms
    return both


def add_counters(total: RetrievalTrace, part: RetrievalTrace) -> None:
    total.cells_probed += part.cells_probed
    total.token_hits += part.token_hits
    total.candidate_docs += part.candidate_docs
    total.pruned_docs_kept += part.pruned_docs_kept
    total.rescored_docs += part.rescored_docs
    total.vectors_rescored += part.vectors_rescored
    total.bytes_read += part.bytes_read
    total.budget_reached |= part.budget_reached


class Detail(IntEnum):
    """What a shard answers a search with."""

    SCORES = 0
    ESTIMATES = 1  # estimated scores, if that lets the shard skip the rescore
    DOCUMENTS = 2  # exact scores and the documents


@dataclass(slots=True)
class ShardResult:
    """One shard's hits: best first, ties by id. For a get, the ids found, with no scores."""

    ids: list[str]
    scores: list[float]
    trace: RetrievalTrace
    margin: float | None = None  # if set, the scores are estimates, and may be this much too low
    sizes: Sequence[int] = ()  # for each id, the bytes of its selected fields
    documents: Sequence[Document] = ()  # those that fit the reply, each sent once
    field_types: Mapping[str, Collection[str]] | None = None  # the types at each filtered field
    known_fields: Sequence[str] = ()  # spelling hints, if a filtered field does not exist
    last_stage: str = ""  # for `why`: the last stage before the rescore that its document entered


@dataclass(slots=True)
class SearchResult:
    hits: list[Hit]
    trace: RetrievalTrace
    generation: int
    missing_shards: list[int] = field(default_factory=list)  # only ever with allow_partial
    request_id: str = ""  # as in the server's log
    unknown_ids: list[str] = field(default_factory=list)  # ids given to rerank that were not found
    warnings: list[str] = field(default_factory=list)  # likely mistakes in the request


@dataclass(slots=True)
class WriteResult:
    generation: int  # a generation that holds the write
    existed: int  # how many of the ids the index had: the documents replaced or deleted
    documents: int  # in the index afterwards
    warnings: list[str] = field(default_factory=list)  # likely mistakes in the request


@dataclass(slots=True)
class Compaction:
    generation: int
    segments: int
    renewed: bool  # whether the index got a new codebook
    freed_bytes: int
    advice: str  # as in Status
