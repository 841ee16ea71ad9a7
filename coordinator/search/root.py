"""The one search path: encode, broadcast, merge, fetch. A root is one generation."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress, takewhile
from typing import Any

import numpy as np

from coordinator.diagnostics.explain import explain, fetch_vectors
from coordinator.search.budgets import ShardSize, divide
from coordinator.search.call import Call
from coordinator.search.defaults import with_defaults
from coordinator.search.encoding import UNREADABLE, bring_into_range
from coordinator.search.fetch import Fetch, make_hits
from coordinator.search.phases import LostMidway, Rounds
from coordinator.search.reranking import rank_stored, rank_texts
from coordinator.search.shards import Shards, holders
from coordinator.search.traces import Stopwatch, aggregate
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery, check_ids
from latefleet.api.results import Document, SearchResult, add_counters
from latefleet.api.settings import SearchSettings
from latefleet.api.specs import (
    Candidates,
    FieldSelection,
    SearchSpec,
    check_explained,
    idle_options,
)

_ALWAYS_TAKEN = 512  # vectors of a query
_MOST_PROBED = 2**31  # those times the centroids


class RootSearcher:
    """Thread-safe. Its shards are in this process, or in others."""

    def __init__(self, view: IndexView, shards: Shards) -> None:
        self.view, self.shards = view, shards
        self._divided = lru_cache(maxsize=256)(partial(_divide, view.defaults, shards.sizes))

    def search(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call | None = None
    ) -> list[SearchResult]:
        """A result for each query; or for the first few, if `call.allow_fewer`."""
        if spec.explain:
            check_explained(spec.settings.k)
        call = call or Call()
        readable = [self.view.encoding.is_readable(query, spec.query_maxlen) for query in queries]
        if all(readable):
            return self._search(queries, spec, call)
        found = iter(self._search(list(compress(queries, readable)), spec, call))
        results = (next(found, None) if each else self._nothing(call) for each in readable)
        return list(takewhile(bool, results))  # type: ignore[arg-type]

    def rounds(
        self, vectors: list[np.ndarray], spec: SearchSpec, call: Call, watch: Stopwatch
    ) -> tuple[Rounds, dict[str, Document]]:
        """Broadcasts, merges and fetches."""
        settings, shares = self._divided(spec.settings, spec.use_defaults)
        call.allow_partial, call.missing = settings.allow_partial, {}
        while True:
            try:
                rounds = Rounds(self.shards, vectors, settings, spec, shares, call, watch)
                return rounds, rounds.fetch()
            except LostMidway:
                watch.lap("fan_out")

    def rerank(
        self, query: CheckedQuery, given: Candidates, spec: SearchSpec, call: Call | None = None
    ) -> SearchResult:
        if spec.explain:
            check_explained(len(given.texts or given.ids or ()))
        if given.texts and spec.scope.filter is not None:
            raise InvalidArgument(
                "texts have no metadata to filter on; rerank ids, or give no filter"
            )
        call = call or Call()
        if not self.view.encoding.is_readable(query, spec.query_maxlen):
            return self._nothing(call)
        watch = Stopwatch(call.arrived)
        [vectors], [factor] = self._encode([query], spec, call)
        watch.lap("encode_query")
        if given.texts is None:
            ranked = rank_stored(self.shards, vectors, given.ids or [], spec, call, watch)
        else:
            ranked = rank_texts(self.view, vectors, given.texts, spec, call, watch)
        hits = make_hits(ranked.winners, factor, ranked.documents, spec.fields)
        if spec.explain:
            explain(self.view, query, spec, vectors, factor, hits, ranked.with_vectors, call)
            watch.lap("explain")
        shards = len(self.shards.sizes) if given.texts is None else 0
        trace = aggregate(ranked.answers, shards, len(vectors), watch)
        add_counters(trace, ranked.own_work)
        warnings = ranked.warnings + idle_options(spec, isinstance(query, str))
        return SearchResult(
            hits, trace, self.view.generation, unknown_ids=ranked.unknown_ids, warnings=warnings
        )

    def get(
        self, ids: Iterable[str], vectors: bool = False, call: Call | None = None
    ) -> list[Document | None]:
        wanted, call = check_ids(ids, vectors), call or Call()
        reading = FieldSelection(vectors=vectors)
        distinct = list(dict.fromkeys(wanted))
        answers = self.shards.get(dict.fromkeys(holders(self.shards), distinct), reading, call)
        homes = {id_: shard for shard, held in answers.items() for id_ in held.ids}
        fetch = Fetch(self.shards, reading, call)
        fetch.note(answers.values())
        documents = fetch.checked([(id_, 0.0, homes[id_]) for id_ in wanted if id_ in homes])
        return list(map(documents.get, wanted))

    def _search(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call
    ) -> list[SearchResult]:
        if not queries:
            return []
        watch = Stopwatch(call.arrived)
        vectors, factors = self._encode(queries, spec, call)
        watch.lap("encode_query")
        rounds, documents = self.rounds(vectors, spec, call, watch)
        pairs = zip(rounds.winners, factors, strict=False)
        hits = [make_hits(winners, factor, documents, spec.fields) for winners, factor in pairs]
        watch.lap("fetch")
        if spec.explain:
            for n, winners in enumerate(rounds.winners):
                stored = fetch_vectors(self.shards, winners, call)
                explain(self.view, queries[n], spec, vectors[n], factors[n], hits[n], stored, call)
            watch.lap("explain")
        shards, generation = len(self.shards.sizes), self.view.generation
        return [
            SearchResult(
                found,
                aggregate(rounds.answers[n], shards, len(vectors[n]), watch),
                generation,
                sorted(call.missing),
                warnings=rounds.warnings + idle_options(spec, isinstance(queries[n], str)),
            )
            for n, found in enumerate(hits)
        ]

    def _nothing(self, call: Call) -> SearchResult:
        trace = aggregate([], len(self.shards.sizes), 0, Stopwatch(call.arrived))
        return SearchResult([], trace, self.view.generation, warnings=[UNREADABLE])

    def _encode(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call
    ) -> tuple[list[np.ndarray], list[float]]:
        """The vectors to search, and what their scores are to be multiplied by."""
        vectors, factors = [], []
        for encoded in self.view.encoding.encode_readable(queries, spec.query_maxlen, call):
            if len(encoded) > _ALWAYS_TAKEN:
                _check_length(len(encoded), self.view.index.codebook.ncentroids)
            query, factor = bring_into_range(encoded)
            vectors.append(query)
            factors.append(factor / len(query) if spec.normalize else factor)
        return vectors, factors


def _check_length(vectors: int, ncentroids: int) -> None:
    """A shard's probe keeps a table of all centroids for every 32 vectors of a query."""
    if vectors > (most := max(_ALWAYS_TAKEN, _MOST_PROBED // ncentroids)):
        raise InvalidArgument(
            f"the query has {vectors:,} vectors, and an index of {ncentroids:,} centroids takes "
            f"at most {most:,}; shorten it"
        )


def _divide(
    defaults: Mapping[str, Any],
    sizes: Sequence[ShardSize],
    settings: SearchSettings,
    use_defaults: bool,
) -> tuple[SearchSettings, dict[int, SearchSettings]]:
    """The settings that take effect, and each shard's share of them."""
    if use_defaults:
        settings = with_defaults(settings, defaults)
    return settings, divide(settings, sizes)
