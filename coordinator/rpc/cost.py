"""Estimates a request's work before it runs. The unit is one search with default settings."""

from collections.abc import Sequence
from math import inf

from coordinator.search.call import Call
from latefleet.api.filters import Filter
from latefleet.api.requests import CheckedQuery
from latefleet.api.specs import Candidates, SearchSpec

_HEAVY = 64  # a request with more work is heavy
# What such a search has, roughly.
_VECTORS, _HITS, _CELLS, _DOCUMENTS = 32, 10, 25, 30
_ENCODING = 8  # the work of encoding a text of that many tokens
_CHARACTERS = 5 * _VECTORS
_LOOKUPS = 500  # ids, or characters of a filter, that make one unit of work


def classify(call: Call, work: float) -> None:
    if work > _HEAVY:
        call.mark_heavy()


def of_search(query: CheckedQuery, spec: SearchSpec) -> float:
    settings = spec.settings
    if settings.exhaustive:
        return inf
    depth = max(
        max(1, spec.depth / _HITS) * (settings.effort or 1),
        (settings.ndocs or 0) / _DOCUMENTS,
        (settings.ncells or 0) / _CELLS,
    )
    return _of_scoring(query, spec, depth, settings.k)


def of_rerank(query: CheckedQuery, given: Candidates, spec: SearchSpec) -> float:
    count = len(given.texts or given.ids or ())
    scoring = _of_scoring(query, spec, count / _DOCUMENTS, min(count, spec.settings.k))
    return scoring + of_encoding(given.texts or ())


def of_get(ids: int, vectors: bool) -> float:
    return ids if vectors else ids / _DOCUMENTS


def of_filter(filter_: Filter | None) -> float:
    return len(filter_.json) / _LOOKUPS if filter_ else 0


def of_encoding(texts: Sequence[str]) -> float:
    return _ENCODING * sum(map(_length, texts))


def _of_scoring(query: CheckedQuery, spec: SearchSpec, depth: float, hits: int) -> float:
    filter_, ids = spec.scope
    lookups = len(ids or ()) + len(filter_.json if filter_ else "")
    work = depth + hits * spec.explain
    if isinstance(query, str):
        length = max(_length(query), (spec.query_maxlen or 0) / _VECTORS)
        return length * (work + _ENCODING) + lookups / _LOOKUPS
    return max(1, len(query) / _VECTORS) * work + lookups / _LOOKUPS


def _length(text: str) -> float:
    return max(1, len(text) / _CHARACTERS)
