"""One query's result, before it is made into objects for Python or a message for gRPC."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from coordinator.search.merge import Hits
from latefleet.api.explanations import Match
from latefleet.api.metadata import load_metadata
from latefleet.api.results import Hit, Passage, RetrievalTrace, SearchResult
from latefleet.api.shard_results import Contents
from latefleet.api.specs import FieldSelection
from latefleet.api.traces import whole_trace


@dataclass(slots=True)
class Answer:
    ids: Sequence[str]
    scores: list[float]
    texts: Sequence[bytes]  # these two are as stored, and empty if they were not asked for
    metadata: Sequence[bytes]
    shards: np.ndarray  # that hold the hits
    traces: np.ndarray  # by round and shard at first, and as `aggregate` gives them at the end
    passages: Sequence[Passage | None]
    generation: int
    missing_shards: Sequence[int] = ()
    warnings: Sequence[str] = ()
    unknown_ids: Sequence[str] = ()
    matches: list[list[Match]] = field(default_factory=list)  # for each hit, with `explain`
    shows_trace: bool = True

    def apply_scale(self, factor: float, min_score: float | None) -> None:
        """Multiplies the scores, and then drops the hits that score too little."""
        if factor != 1:
            self.scores = [score * factor for score in self.scores]
        if min_score is not None:
            kept = [score >= min_score for score in self.scores]
            self.shards = self.shards[np.array(kept, bool)]
            for name in ("ids", "scores", "texts", "metadata", "passages"):
                setattr(self, name, list(compress(getattr(self, name), kept)))

    def result(self) -> SearchResult:
        columns = zip(self.ids, self.scores, self.texts, self.metadata, self.passages, strict=True)
        hits = [
            Hit(id_, score, text.decode(), load_metadata(metadata.decode()), [], passage)
            for id_, score, text, metadata, passage in columns
        ]
        for hit, matches in zip(hits, self.matches, strict=False):
            hit.matches = matches
        trace = whole_trace(self.traces) if self.shows_trace else RetrievalTrace()
        notes = list(self.unknown_ids), list(self.warnings)
        return SearchResult(hits, trace, self.generation, list(self.missing_shards), "", *notes)


def answers_of(
    winners: Hits,
    fields: FieldSelection,
    rounds: np.ndarray,
    generation: int,
    missing_shards: Sequence[int] = (),
    warnings: Sequence[str] = (),
) -> list[Answer]:
    """One for each query that `rounds`, [queries, rounds, shards, columns], has traces of."""
    ids, scores, offsets = winners.ids, winners.scores.tolist(), winners.offsets(len(rounds))
    texts: Sequence[bytes]
    metadata: Sequence[bytes]
    if stored := winners.contents:
        texts, metadata = stored.texts, stored.metadata
    else:
        texts = metadata = [b""] * len(ids)
    passages = _passages(stored, fields) or [None] * len(ids)
    return [
        Answer(
            ids[own],
            scores[own],
            texts[own],
            metadata[own],
            winners.shards[own],
            rounds[n],
            passages[own],
            generation,
            missing_shards,
            warnings,
        )
        for n, own in enumerate(map(slice, offsets, offsets[1:]))
    ]


def _passages(stored: Contents | None, fields: FieldSelection) -> list[Passage | None]:
    if stored is None or stored.spans is None or not fields.has_passage:
        return []
    passages: list[Passage | None] = []
    is_cut = not fields.has("text")
    texts = stored.passage_texts if is_cut else stored.texts
    for (start, end), stored_text in zip(stored.spans.tolist(), texts, strict=True):
        text = stored_text.decode() if is_cut else stored_text.decode()[start:end]
        passages.append(Passage(text, start, start + len(text)) if start >= 0 else None)
    return passages
