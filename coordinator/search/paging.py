"""The options `offset` and `group_by`, which build one list of hits from several searches.

A search is approximate, so a deeper one may find a hit that belongs on an earlier page, and push
another to the next. The list is therefore made in tiers, which end after 1, 2, 5, 10, 20... pages.
Each tier is the best hits of a search to its own depth that no earlier tier has. Every request
makes the same tiers, so pages never overlap, and a hit that one tier missed comes in the next.
"""

import json
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from coordinator.search.merge import Hits, rank
from latefleet.api.filters import none_of, within
from latefleet.api.metadata import scalars_at, select_paths
from latefleet.api.settings import MAX_K
from latefleet.api.specs import MAX_GROUPS, FieldSelection, SearchSpec

Found = tuple[Hits, list[str]]  # best first, with the contents of the search's fields; and warnings
Search = Callable[[SearchSpec], Found]

_CACHE_BYTES, _HIT_BYTES = 2**25, 256
_HITS_PER_GROUP = 2  # that the first search expects to pass
_MOST_CARRIED = 256  # a search for no more hits brings their documents along, to save a fetch


def page_of(search: Search, spec: SearchSpec) -> Found:
    """The hits from `offset` on. They have their contents only if those came along."""
    chosen = _Chosen(search, spec)
    for end in _tier_ends(spec.settings.k, MAX_GROUPS if spec.group_by else MAX_K):
        if not chosen.add_tier(end) or end >= spec.depth:
            break
    hits, warnings = _joined(chosen.tiers), [*chosen.warnings]
    if spec.group_by and hits.ids and not chosen.values:
        warnings.append(f"no hit has a value in {spec.group_by!r:.60}, so group_by had no effect")
    return hits.take(np.arange(len(hits.ids))[spec.offset : spec.depth]), warnings


class RecentTiers:
    """The searches behind recent pages of one view, so that the next page need not repeat them."""

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[Found, int]] = {}  # with its bytes, oldest first
        self._bytes, self._lock = 0, threading.Lock()

    def cached(self, search: Search, shards: object, query: np.ndarray) -> Search:
        """`shards` is what is searched, which differs between tokens' scopes."""

        def search_once(spec: SearchSpec) -> Found:
            (filter_, ids), digest = spec.scope, sha256(query.data)
            digest.update(repr((filter_ and filter_.json, ids, spec.fields)).encode())
            key = shards, digest.digest(), len(query), spec.settings, spec.use_defaults
            if kept := self._found.get(key):
                return kept[0]
            self._keep(key, found := search(spec))
            return found

        return search_once

    def _keep(self, key: Hashable, found: Found) -> None:
        hits, _ = found
        size = _HIT_BYTES * (len(hits.ids) + 8) + sum(map(len, hits.ids))
        size += int(hits.contents.sizes.sum()) if hits.contents else 0
        with self._lock:
            if key not in self._found:
                self._found[key], self._bytes = (found, size), self._bytes + size
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._found.pop(next(iter(self._found)))[1]


def _joined(parts: list[Hits]) -> Hits:
    has_all = all(part.contents for part in parts)
    return Hits.join([part if has_all else replace(part, contents=None) for part in parts])


def _tier_ends(k: int, most: int) -> Iterator[int]:
    for power in range(len(str(most))):
        yield from (min(k * step * 10**power, most) for step in (1, 2, 5))


class _Chosen:
    """The list so far. A hit joins it unless it is there, or shares a value with one that is."""

    def __init__(self, search: Search, spec: SearchSpec) -> None:
        self._search, self._spec, self._field = search, spec, spec.group_by
        self._wanted = FieldSelection(spec.fields)
        self.tiers: list[Hits] = []
        self.values: dict[Hashable, Any] = {}  # of the field; true and 1 are equal as keys
        self.warnings: list[str] = []  # of the first search, whose filter is the caller's own
        self._ids: set[str] = set()
        self._without_value = 0  # chosen hits that no filter can leave out of a search

    def add_tier(self, end: int) -> bool:
        """Makes the list that long. Returns False if the documents ran out first."""
        parts, is_exhausted = [], False
        per_hit = _HITS_PER_GROUP if self._field else 1
        while len(self._ids) < end and not is_exhausted:
            k = min(self._without_value + per_hit * (end - len(self._ids)), MAX_K)
            carries = k <= _MOST_CARRIED and self._wanted.has_passage and not self._spec.offset
            hits, warnings = self._search(self._next_spec(k, carries))
            self.warnings = self.warnings if self._ids else warnings
            new = self._choose(hits, end)
            parts.append(self._as_wanted(new) if carries else replace(new, contents=None))
            is_exhausted, per_hit = len(hits.ids) < k or not parts[-1].ids, 2 * per_hit
        tier = _joined(parts)
        self.tiers.append(tier.take(rank(tier).order) if len(parts) > 1 else tier)
        return len(self._ids) == end

    def _next_spec(self, k: int, carries: bool) -> SearchSpec:
        """The groups that were found are filtered out, so a large one cannot hide the others."""
        spec, scope = self._spec, self._spec.scope
        if self._field and self.values:
            others = none_of(self._field, list(self.values.values()))
            scope = scope._replace(filter=within(scope.filter, others))
        fields: tuple[str, ...] | None = (f"metadata.{self._field}",) if self._field else ()
        if carries:
            fields = spec.fields and (*spec.fields, f"metadata.{self._field}")
        settings = replace(spec.settings, k=k)
        return spec._replace(settings=settings, scope=scope, fields=fields, explain=False)

    def _choose(self, hits: Hits, end: int) -> Hits:
        chosen = []
        for at, id_ in enumerate(hits.ids):
            values = self._values(hits, at)
            if id_ not in self._ids and self.values.keys().isdisjoint(values):
                chosen.append(at)
                self._ids.add(id_)
                self.values |= values
                self._without_value += not values
                if len(self._ids) == end:
                    break
        return hits.take(np.array(chosen, np.int64))

    def _as_wanted(self, hits: Hits) -> Hits:
        """Leaves the grouping field out of the metadata, unless the caller asked for it."""
        if hits.contents and not self._wanted.has("metadata"):
            paths = self._wanted.metadata_paths
            kept = (select_paths(json.loads(each), paths) for each in hits.contents.metadata)
            hits.contents.metadata = [json.dumps(each).encode() for each in kept]
        return hits

    def _values(self, hits: Hits, at: int) -> dict[Hashable, Any]:
        if not (self._field and hits.contents and (stored := hits.contents.metadata[at])):
            return {}
        found = scalars_at(json.loads(stored), self._field)
        return {(isinstance(value, bool), value): value for value in found}
