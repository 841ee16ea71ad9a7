"""Decides the settings with which each shard runs a search.

The search is divided, so that its cost does not grow with the number of shards. If the best
documents fall on shards at random, the count on one shard is binomial, and each shard is asked for
that count's mean plus a margin. In a corpus that is sorted by topic, one shard's whole answer may
reach the top k instead. That shard is then asked again, with the undivided settings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil, sqrt
from typing import Any, NamedTuple

from latefleet.api.settings import SearchSettings
from latefleet.api.shard_results import Detail
from latefleet.api.writes import STORED_SETTINGS

# In standard deviations. Too few hits cost a second round; too small an ndocs only trims the
# least promising candidates.
K_MARGIN = 2.5
NDOCS_MARGIN = 1.5
# The multiples of k that all shards may be asked for, and still send their documents. A second
# round costs a shard more than rescoring a few documents that will not win.
_MOST_ASKED = 4
_GROWTH = {"ndocs": (1.0, 2**30), "ncells": (0.5, 2**24)}  # the power of k, and the upper limit


class ShardSize(NamedTuple):
    documents: int
    vectors: int


class Budgets(NamedTuple):
    total: SearchSettings  # with the index's defaults
    by_shard: dict[int, SearchSettings]
    detail: Detail  # what shards answer with


def plan_budgets(
    defaults: Mapping[str, Any],
    sizes: Sequence[ShardSize],
    settings: SearchSettings,
    use_defaults: bool,
    fetches: bool,
) -> Budgets:
    total = with_defaults(settings, defaults) if use_defaults else settings
    by_shard = divide(total, sizes)
    if sum(own.k for own in by_shard.values()) <= _MOST_ASKED * total.k:
        # Many of the shards' hits will win, so their documents may as well come along.
        return Budgets(total, by_shard, Detail.DOCUMENTS if fetches else Detail.SCORES)
    is_fixed = total.exhaustive or total.ndocs is not None
    return Budgets(total, by_shard, Detail.SCORES if is_fixed else Detail.ESTIMATES)


def with_defaults(settings: SearchSettings, defaults: Mapping[str, Any]) -> SearchSettings:
    """Fills what a request leaves out from the settings that the index stores.

    Stored counts grow when the request's k is larger than the one that they were set for.
    A request with an `effort` takes no defaults, since it could not scale a fixed depth.
    """
    if settings.effort is not None:
        return settings
    stored = {name: defaults[name] for name in STORED_SETTINGS if name in defaults}
    growth = max(1, settings.k / defaults.get("k", 10))
    for name, (power, most) in _GROWTH.items():
        if name in stored:
            stored[name] = min(ceil(stored[name] * growth**power), most)
    return replace(settings, **{n: v for n, v in stored.items() if getattr(settings, n) is None})


def divide(settings: SearchSettings, sizes: Sequence[ShardSize]) -> dict[int, SearchSettings]:
    """The first round's settings for each shard that holds documents."""
    held = {shard: size for shard, size in enumerate(sizes) if size.documents}
    if settings.exhaustive or len(held) == 1:
        return dict.fromkeys(held, settings)
    documents = sum(size.documents for size in sizes)
    vectors = sum(size.vectors for size in sizes)
    by_shard = {}
    for shard, size in held.items():
        fraction = size.documents / documents
        ndocs, budget = settings.ndocs, settings.max_vectors
        if ndocs is not None:
            ndocs = _binomial_share(ndocs, fraction, NDOCS_MARGIN)
        if budget is not None:
            # Every shard needs a budget of at least 1, and the rest is rounded down.
            budget = 1 + max(0, budget - len(held)) * size.vectors // max(1, vectors)
        k = _binomial_share(settings.k, fraction, K_MARGIN)
        by_shard[shard] = replace(settings, k=k, ndocs=ndocs, max_vectors=budget)
    return by_shard


def could_do_better(won: int, was_cut: bool, own: SearchSettings, total: SearchSettings) -> bool:
    """Whether a shard with so many winners may hold more, which its `own` settings held back.

    `was_cut` says that its vector budget left a document unscored.
    """
    smaller_budget = was_cut and own.max_vectors != total.max_vectors
    return won >= own.k and (own.k < total.k or own.ndocs != total.ndocs or smaller_budget)


def _binomial_share(total: int, fraction: float, margin: float) -> int:
    mean = total * fraction
    return min(total, ceil(mean + margin * sqrt(mean * (1 - fraction))))
