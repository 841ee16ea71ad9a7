"""What compression loses: the ranking by stored vectors, against that by freshly encoded ones."""

from collections.abc import Callable, Sequence
from math import inf

from latefleet.errors import InvalidArgument
from latefleet.results import Hit

CANDIDATES = 100
_AT_ONCE = 5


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
