"""What compression loses: the ranking by stored vectors, against that by freshly encoded ones."""

import random
from collections.abc import Callable, Mapping, Sequence
from math import inf
from statistics import fmean
from typing import TYPE_CHECKING

from cluster.evaluation import DEPTH, for_each
from coordinator.insight.recall import share_kept
from latefleet.errors import InvalidArgument
from latefleet.requests import Query
from latefleet.results import Hit

if TYPE_CHECKING:
    from coordinator import Searcher
    from latefleet.client import Client

_CANDIDATES = 100
_AT_ONCE = 5


def compression_recall(
    engine: "Client | Searcher", queries: Mapping[str, Query], sample: int
) -> float:
    """The share of the uncompressed top 10 that the exhaustive top 10 holds, on a sample."""

    def kept(query: Query) -> float:
        def score_texts(texts: list[str]) -> list[float]:
            hits = engine.rerank(query, texts=texts).hits
            return [hit.score for hit in sorted(hits, key=lambda hit: int(hit.id))]

        hits = engine.search(query, _CANDIDATES, exhaustive=True).hits
        best = uncompressed_ranking(hits, score_texts, DEPTH)
        return share_kept((hit.id for hit in hits[:DEPTH]), best)

    chosen = dict(random.Random(0).sample(list(queries.items()), min(sample, len(queries))))
    return fmean(for_each(chosen, kept, "Encoding the best documents again").values())


def uncompressed_ranking(
    hits: Sequence[Hit], score_texts: Callable[[list[str]], list[float]], k: int
) -> dict[str, float]:
    """The best `k` of an exhaustive search's hits, by their texts encoded anew.

    Encoding is slow, so it stops where no hit would reach the top even with the largest gain seen.
    """
    if hits and not any(hit.text for hit in hits):
        raise InvalidArgument(
            "compression's loss is measured by encoding documents again, and this index holds "
            "no text; leave out --losses"
        )
    fresh: dict[str, float] = {}
    gain = -inf
    while rest := hits[len(fresh) :]:
        if len(fresh) > k and rest[0].score + gain < sorted(fresh.values())[-k]:
            break
        batch = rest[:_AT_ONCE]
        for hit, score in zip(batch, score_texts([hit.text for hit in batch]), strict=True):
            fresh[hit.id] = score
            gain = max(gain, score - hit.score)
    return dict(sorted(fresh.items(), key=lambda item: (-item[1], item[0]))[:k])
