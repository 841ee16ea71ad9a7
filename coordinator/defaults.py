"""Applies the search settings that an index stores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from latefleet.settings import SearchSettings

_DEPTHS = ("ncells", "centroid_threshold", "ndocs", "effort")


def with_defaults(settings: SearchSettings, defaults: Mapping[str, Any]) -> SearchSettings:
    """They fill what a request leaves out. `ndocs` grows with k past the k that it was set for.

    A request with an `effort` takes none, since it could not scale a depth that they fixed.
    """
    if settings.effort is not None:
        return settings
    stored = {name: defaults[name] for name in _DEPTHS if name in defaults}
    if "ndocs" in stored:
        growth = max(1, settings.k / defaults.get("k", 10))
        stored["ndocs"] = int(min(stored["ndocs"] * growth, 2**30))
    return replace(settings, **{n: v for n, v in stored.items() if getattr(settings, n) is None})
