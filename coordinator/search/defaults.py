"""Applies the search settings that an index stores."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from latefleet.api.settings import SearchSettings

_DEPTHS = ("ncells", "centroid_threshold", "ndocs", "effort")
_GROWTH = {"ndocs": (1.0, 2**30), "ncells": (0.5, 2**24)}  # the power of k, and the most


def with_defaults(settings: SearchSettings, defaults: Mapping[str, Any]) -> SearchSettings:
    """They fill what a request leaves out. Counts grow with k past the k that they were set for.

    A request with an `effort` takes none, since it could not scale a depth that they fixed.
    """
    if settings.effort is not None:
        return settings
    stored = {name: defaults[name] for name in _DEPTHS if name in defaults}
    growth = max(1, settings.k / defaults.get("k", 10))
    for name, (power, most) in _GROWTH.items():
        if name in stored:
            stored[name] = min(ceil(stored[name] * growth**power), most)
    return replace(settings, **{n: v for n, v in stored.items() if getattr(settings, n) is None})
