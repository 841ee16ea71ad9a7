"""Divides one search among shards, so that its cost does not grow with their number.

If the best documents fall on shards at random, the count on one shard is binomial. Each shard is
asked for that count's mean plus a margin. Where they do not, as in a corpus sorted by topic, a
shard's whole answer reaches the top k, and it is asked again with the totals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil, sqrt
from typing import NamedTuple

from latefleet.api.results import Detail, ShardResult
from latefleet.api.settings import SearchSettings

# In standard deviations. Too few hits cost a second round; too small an ndocs only trims the
# least promising candidates.
K_MARGIN = 2.5
NDOCS_MARGIN = 1.5
_MOST_ASKED = 2  # in multiples of k


class ShardSize(NamedTuple):
    documents: int
    vectors: int


def divide(settings: SearchSettings, sizes: Sequence[ShardSize]) -> dict[int, SearchSettings]:
    """The first round's settings for each shard that holds documents."""
    held = {shard: size for shard, size in enumerate(sizes) if size.documents}
    if settings.exhaustive or len(held) == 1:
        return dict.fromkeys(held, settings)
    documents = sum(size.documents for size in sizes)
    vectors = sum(size.vectors for size in sizes)
    shares = {}
    for shard, size in held.items():
        fraction = size.documents / documents
        ndocs, budget = settings.ndocs, settings.max_vectors
        if ndocs is not None:
            ndocs = _binomial_share(ndocs, fraction, NDOCS_MARGIN)
        if budget is not None:
            # Every shard needs a budget of at least 1, and the rest is rounded down.
            budget = 1 + max(0, budget - len(held)) * size.vectors // max(1, vectors)
        k = _binomial_share(settings.k, fraction, K_MARGIN)
        shares[shard] = replace(settings, k=k, ndocs=ndocs, max_vectors=budget)
    return shares


def choose_detail(
    totals: SearchSettings, shares: Mapping[int, SearchSettings], fetches: bool
) -> Detail:
    """If most hits will win, their documents come along. If few will, they are not yet rescored."""
    if sum(share.k for share in shares.values()) <= _MOST_ASKED * totals.k:
        return Detail.DOCUMENTS if fetches else Detail.SCORES
    return Detail.SCORES if totals.exhaustive or totals.ndocs is not None else Detail.ESTIMATES


def could_do_better(result: ShardResult, share: SearchSettings, totals: SearchSettings) -> bool:
    """Whether a shard has more documents, and its share is what held it back."""
    if len(result.ids) < share.k:
        return False
    smaller_budget = result.trace.budget_reached and share.max_vectors != totals.max_vectors
    return share.k < totals.k or share.ndocs != totals.ndocs or smaller_budget


def _binomial_share(total: int, fraction: float, margin: float) -> int:
    mean = total * fraction
    return min(total, ceil(mean + margin * sqrt(mean * (1 - fraction))))
