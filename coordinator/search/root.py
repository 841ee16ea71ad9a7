"""Searches one view of an index over all of its shards: encode, broadcast, merge, fetch."""

from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import compress, takewhile

import numpy as np

from coordinator.diagnostics.explain import explain, fetch_vectors
from coordinator.search.budgets import Budgets, plan_budgets
from coordinator.search.call import Call
from coordinator.search.encoding import UNREADABLE, bring_into_range
from coordinator.search.fetch import AnswerBudget, Fetch, make_hits
from coordinator.search.merge import Round, merged_warnings
from coordinator.search.phases import Phases, ShardLost
from coordinator.search.reranking import rank_stored, rank_texts
from coordinator.search.shards import Session, Shards, nonempty
from coordinator.search.traces import Stopwatch, aggregate
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery, check_ids
from latefleet.api.results import Document, SearchResult, add_counters
from latefleet.api.specs import (
    Candidates,
    FieldSelection,
    SearchSpec,
    check_explained,
    idle_options,
)

_ALWAYS_TAKEN = 512  # a query may have this many vectors in any index
_MOST_PROBED = 2**31  # past those, the limit on its vectors times the index's centroids


class RootSearcher:
    """The root of a search, whose leaves are shards in this process or in others. Thread-safe."""

    def __init__(self, view: IndexView, shards: Shards) -> None:
        self.view, self.shards = view, shards
        self._budgets = lru_cache(maxsize=256)(partial(plan_budgets, view.defaults, shards.sizes))

    def search(
        self,
        queries: list[CheckedQuery],
        spec: SearchSpec,
        call: Call | None = None,
        budget: AnswerBudget | None = None,
    ) -> list[SearchResult]:
        """A result for each query, or for as many as fit the `budget`."""
        if spec.explain:
            check_explained(spec.settings.k)
        call = call or Call()
        readable = [self.view.encoding.is_readable(query, spec.query_maxlen) for query in queries]
        if all(readable) and queries:
            return self._search(queries, spec, call, budget)
        kept = list(compress(queries, readable))
        found = iter(self._search(kept, spec, call, budget) if kept else ())
        results = (next(found, None) if each else self._nothing(call) for each in readable)
        return list(takewhile(bool, results))  # type: ignore[arg-type]

    def _search(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call, budget: AnswerBudget | None
    ) -> list[SearchResult]:
        watch = Stopwatch(call.arrived)
        vectors, factors = self._encode(queries, spec, call, watch)
        session = self.shards.session(call, spec.settings.allow_partial)
        phases = Phases(session, vectors, spec, self.budgets(spec), watch)
        while True:
            try:
                answers = phases.broadcast()
                winners = phases.merge(answers)
                documents, count = phases.fetch(answers, winners, call, budget)
                break
            except ShardLost:
                watch.lap("fan_out")
        hits = [make_hits(winners[n], factors[n], documents, spec.fields) for n in range(count)]
        watch.lap("fetch")
        if spec.explain:
            for n in range(count):
                stored = fetch_vectors(session, winners[n], call)
                explain(self.view, queries[n], spec, vectors[n], factors[n], hits[n], stored, call)
            watch.lap("explain")
        warnings, shards = _filter_warnings(spec, answers, session), len(self.shards.sizes)
        return [
            SearchResult(
                hits[n],
                aggregate(answers[n], shards, len(vectors[n]), watch),
                self.view.generation,
                sorted(session.missing),
                warnings=warnings + idle_options(spec, isinstance(queries[n], str)),
            )
            for n in range(count)
        ]

    def budgets(self, spec: SearchSpec) -> Budgets:
        return self._budgets(spec.settings, spec.use_defaults, spec.fields != ())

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
        [vectors], [factor] = self._encode([query], spec, call, watch)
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
        session, fields = self.shards.session(call), FieldSelection(vectors=vectors)
        distinct = list(dict.fromkeys(wanted))
        answers = session.get(dict.fromkeys(nonempty(self.shards), distinct), fields)
        shard_of = {id_: shard for shard, held in answers.items() for id_ in held.ids}
        fetch = Fetch(session, fields, call)
        fetch.add(answers.values())
        found = [(id_, 0.0, shard_of[id_]) for id_ in wanted if id_ in shard_of]
        return list(map(fetch.read_checked(found).get, wanted))

    def _nothing(self, call: Call) -> SearchResult:
        trace = aggregate([], len(self.shards.sizes), 0, Stopwatch(call.arrived))
        return SearchResult([], trace, self.view.generation, warnings=[UNREADABLE])

    def _encode(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call, watch: Stopwatch
    ) -> tuple[list[np.ndarray], list[float]]:
        """The vectors to search, and what their scores are to be multiplied by."""
        vectors, factors = [], []
        for encoded in self.view.encoding.encode_readable(queries, spec.query_maxlen, call):
            if len(encoded) > _ALWAYS_TAKEN:
                _check_length(len(encoded), self.view.index.codebook.ncentroids)
            query, factor = bring_into_range(encoded)
            vectors.append(query)
            factors.append(factor / len(query) if spec.normalize else factor)
        watch.lap("encode_query")
        return vectors, factors


def _check_length(vectors: int, ncentroids: int) -> None:
    """A shard's probe keeps a table of all centroids for every 32 vectors of a query."""
    if vectors > (most := max(_ALWAYS_TAKEN, _MOST_PROBED // ncentroids)):
        raise InvalidArgument(
            f"the query has {vectors:,} vectors, and an index of {ncentroids:,} centroids takes "
            f"at most {most:,}; shorten it"
        )


def _filter_warnings(spec: SearchSpec, answers: list[list[Round]], session: Session) -> list[str]:
    """A partial search has none, since the missing shards may hold what the others lack."""
    if spec.scope.filter is None or session.missing:
        return []
    return merged_warnings(spec.scope.filter, answers[0][0].values())
