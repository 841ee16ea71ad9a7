"""What searches, lookups and writes return. They are not frozen, as that slows creation."""

import json
from dataclasses import dataclass, field, fields
from html import escape
from typing import Any

from latefleet.api.explanations import Match

_SHOWN_CHARACTERS = 400  # of a cell in a notebook


@dataclass(slots=True)
class Document:
    id: str
    text: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    vectors: Any = field(default=None, compare=False, repr=False)  # [tokens, dim], or None


@dataclass(slots=True)
class Passage:
    """The part of a document's text that gave the document its score."""

    text: str
    start: int  # in code points of the document's text
    end: int


@dataclass(slots=True)
class Hit:
    id: str
    score: float
    text: str
    metadata: dict[str, Any]
    matches: list[Match] = field(default_factory=list)  # only with `explain`
    passage: Passage | None = None  # None if the vectors were given, or `fields` leaves it out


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


@dataclass(slots=True)
class SearchResult:
    hits: list[Hit]
    trace: RetrievalTrace
    generation: int
    missing_shards: list[int] = field(default_factory=list)  # only ever with allow_partial
    request_id: str = ""  # as in the server's log
    unknown_ids: list[str] = field(default_factory=list)  # ids given to rerank that were not found
    warnings: list[str] = field(default_factory=list)  # likely mistakes in the request

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        rows = [_row("th", "", "id", "score", "text", "metadata")]
        for rank, hit in enumerate(self.hits, 1):
            metadata = json.dumps(hit.metadata, ensure_ascii=False) if hit.metadata else ""
            text = (hit.passage or hit).text
            rows.append(_row("td", str(rank), hit.id, f"{hit.score:.2f}", text, metadata))
        warnings = "".join(f"<p>Warning: {escape(each)}</p>" for each in self.warnings)
        # These classes keep MathJax from reading dollar signs as formulas.
        plain = "tex2jax_ignore mathjax_ignore"
        return f'<div class="{plain}"><table>{"".join(rows)}</table>{warnings}</div>'


def _row(tag: str, *texts: str) -> str:
    cut = (each[:_SHOWN_CHARACTERS] + "\u2026" * (len(each) > _SHOWN_CHARACTERS) for each in texts)
    cells = (f'<{tag} dir="auto" style="text-align: start">{escape(each)}</{tag}>' for each in cut)
    return f"<tr>{''.join(cells)}</tr>"


@dataclass(slots=True)
class WriteResult:
    generation: int  # a generation that holds the write
    existed: int  # how many of the ids the index had: the documents replaced, updated or deleted
    documents: int  # in the index, or the token's scope, afterwards
    warnings: list[str] = field(default_factory=list)  # likely mistakes in the request


@dataclass(slots=True)
class Compaction:
    generation: int
    segments: int
    renewed: bool  # whether the index got a new codebook
    freed_bytes: int
    advice: str  # as in Status
