"""One query's result, before it is made into objects for Python or a message for gRPC."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from coordinator.search.merge import Hits
from latefleet.api.explanations import Match
from latefleet.api.metadata import load_metadata
from latefleet.api.results import Hit, SearchResult
from latefleet.api.traces import whole_trace


@dataclass(slots=True)
class Answer:
    ids: Sequence[str]
    scores: list[float]
    texts: Sequence[bytes]  # these two are as stored, and empty if they were not asked for
    metadata: Sequence[bytes]
    shards: np.ndarray  # that hold the hits
    traces: np.ndarray  # by round and shard at first, and as `aggregate` gives them at the end
    generation: int
    missing_shards: Sequence[int] = ()
    warnings: Sequence[str] = ()
    unknown_ids: Sequence[str] = ()
    matches: list[list[Match]] = field(default_factory=list)  # for each hit, with `explain`

    def result(self) -> SearchResult:
        columns = zip(self.ids, self.scores, self.texts, self.metadata, strict=True)
        hits = [
            Hit(id_, score, text.decode(), load_metadata(metadata.decode()) if metadata else {})
            for id_, score, text, metadata in columns
        ]
        for hit, matches in zip(hits, self.matches, strict=False):
            hit.matches = matches
        trace, missing = whole_trace(self.traces), list(self.missing_shards)
        notes = list(self.unknown_ids), list(self.warnings)
        return SearchResult(hits, trace, self.generation, missing, "", *notes)


def answers_of(
    winners: Hits,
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
    return [
        Answer(
            ids[own],
            scores[own],
            texts[own],
            metadata[own],
            winners.shards[own],
            rounds[n],
            generation,
            missing_shards,
            warnings,
        )
        for n, own in enumerate(map(slice, offsets, offsets[1:]))
    ]
