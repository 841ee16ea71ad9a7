"""Keyword types of the search options, written by scripts/generate_stubs.py."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict


class RerankOptions(TypedDict, total=False):
    filter: Mapping[str, Any] | None
    query_maxlen: int | None
    fields: Iterable[str] | None
    normalize: bool
    min_generation: int
    explain: bool
    use_cache: bool
    trace: bool
    min_score: float | None


class SearchOptions(RerankOptions, total=False):
    ncells: int | None
    centroid_threshold: float | None
    ndocs: int | None
    max_vectors: int | None
    effort: float | None
    exhaustive: bool
    allow_partial: bool
    ids: Iterable[str] | None
    use_defaults: bool
    offset: int
    group_by: str | None
