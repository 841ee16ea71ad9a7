"""What searches and lookups return. Not frozen, which would make each slower to create."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any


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


class Detail(IntEnum):
    """What a shard answers a search with."""

    SCORES = 0
    ESTIMATES = 1  # where that saves it the rescore
    DOCUMENTS = 2  # and scores


@dataclass(slots=True)
class ShardResult:
    """One shard's best documents: best first, ties by id."""

    ids: list[str]
    scores: list[float]
    trace: RetrievalTrace
    margin: float | None = None  # if set, the scores are estimates, and may be this much too low
    documents: Sequence[Document | None] = ()  # for each id, if they were asked for


@dataclass(slots=True)
class SearchResult:
    hits: list[Hit]
    trace: RetrievalTrace
    generation: int
    missing_shards: list[int] = field(default_factory=list)  # only ever with allow_partial
    request_id: str = ""  # as in the server's log


@dataclass(slots=True)
class WriteResult:
    generation: int  # the first that holds the write
    existed: int  # of its ids, how many the index had: those replaced, or deleted
    documents: int  # in the index afterwards
