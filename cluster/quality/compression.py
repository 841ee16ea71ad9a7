"""Measures what compression loses, by ranking with stored and with freshly encoded vectors."""

import random
from collections.abc import Callable, Mapping, Sequence
from math import inf
from statistics import fmean

from cluster.quality.evaluation import DEPTH, Engine, Queries, for_each
from coordinator.diagnostics.measures import share_kept
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import Query
from latefleet.api.results import Hit

_CANDIDATES = 100
_AT_ONCE = 5


def compression_recall(engine: Engine, queries: Queries, sample: int) -> float:
    """The share of the uncompressed top 10 that the exhaustive top 10 holds, on a sample."""

    def kept(query: Query) -> float | None:
        def score_uncompressed(hits: Sequence[Hit]) -> dict[str, float]:
            # Matches name their tokens only if the document's vectors were made from its text.
            explained = engine.rerank(query, [hit.id for hit in hits], explain=True).hits
            own = [hit for hit in explained if any(match.token for match in hit.matches)]
            scored = engine.rerank(query, texts=[hit.text for hit in own]).hits if own else []
            # A long text that was stored as one passage cannot be compared with its passages now.
            pairs = ((own[int(hit.id)], hit) for hit in scored)
            return {old.id: new.score for old, new in pairs if _is_whole(old) == _is_whole(new)}

        hits = engine.search(query, _CANDIDATES, exhaustive=True, fields=[]).hits
        fresh = uncompressed_scores(hits, score_uncompressed, DEPTH)
        best = sorted(fresh, key=lambda id_: (-fresh[id_], id_))
        return share_kept(list(fresh)[:DEPTH], best[:DEPTH]) if fresh else None

    chosen = dict(random.Random(0).sample(list(queries.items()), min(sample, len(queries))))
    shares = for_each(chosen, kept, "Encoding the best documents again").values()
    if not (measured := [share for share in shares if share is not None]):
        raise InvalidArgument(
            "compression's loss is measured by encoding documents again, and this index holds "
            "no text that its vectors were made from; leave out --losses"
        )
    return fmean(measured)


def _is_whole(hit: Hit) -> bool:
    return hit.passage is None or hit.passage.text == hit.text


def uncompressed_scores(
    hits: Sequence[Hit], score_uncompressed: Callable[[Sequence[Hit]], Mapping[str, float]], k: int
) -> dict[str, float]:
    """Fresh scores for the hits whose text can be encoded again, in the hits' order.

    Encoding is slow, so it stops once no later hit could reach the top k, even with the largest
    score increase seen so far.
    """
    fresh: dict[str, float] = {}
    gain = -inf
    for start in range(0, len(hits), _AT_ONCE):
        batch = hits[start : start + _AT_ONCE]
        if len(fresh) > k and batch[0].score + gain < sorted(fresh.values())[-k]:
            break
        scores = score_uncompressed(batch)
        for hit in batch:
            if hit.id in scores:
                fresh[hit.id] = scores[hit.id]
                gain = max(gain, scores[hit.id] - hit.score)
    return fresh
