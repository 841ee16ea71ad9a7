"""Searches one view of an index over all of its shards: encode, broadcast, merge, fetch."""

from collections.abc import Iterable
from copy import copy
from functools import lru_cache, partial
from itertools import compress, takewhile

import numpy as np

from coordinator.diagnostics.explain import explain, fetch_vectors
from coordinator.search.answer import Answer, answers_of
from coordinator.search.batching import Batcher, Query
from coordinator.search.budgets import Budgets, plan_budgets
from coordinator.search.call import Call
from coordinator.search.encoding import UNREADABLE, Deferred, bring_into_range
from coordinator.search.fetch import AnswerBudget, Fetch, documents_of
from coordinator.search.merge import Hits, Reply
from coordinator.search.paging import Found, RecentTiers, page_of
from coordinator.search.phases import Phases, ShardLost
from coordinator.search.reranking import rank_stored, rank_texts
from coordinator.search.scoped import ScopedShards
from coordinator.search.shards import Shards, nonempty
from coordinator.search.traces import Stopwatch, aggregate
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter
from latefleet.api.requests import CheckedQuery, check_ids
from latefleet.api.results import Document
from latefleet.api.specs import (
    NO_FIELDS,
    Candidates,
    FieldSelection,
    SearchSpec,
    check_explained,
    ignored_option_warnings,
)
from latefleet.api.traces import empty_traces

_MOST_SHARED_VECTORS = 64  # a longer query would hold up the others of a batch
_MOST_SCOPES = 1024
_ALWAYS_TAKEN = 512  # a query may have this many vectors in any index
_MOST_PROBED = 2**31  # past those, the limit on its vectors times the index's centroids


class RootSearcher:
    """The root of a search, whose leaves are shards in this process or in others. Thread-safe."""

    def __init__(self, view: IndexView, shards: Shards, batcher: Batcher | None = None) -> None:
        self.view, self.shards, self._batcher = view, shards, batcher
        self._budgets = lru_cache(maxsize=256)(partial(plan_budgets, view.defaults, shards.sizes))
        self._scoped: dict[str, RootSearcher] = {}  # by the scope's JSON
        self._tiers, self._shows_traces = RecentTiers(), True

    def within(self, scope: Filter | None) -> "RootSearcher":
        """A root to which only the documents that pass `scope` exist."""
        if scope is None:
            return self
        if (root := self._scoped.get(scope.json)) is None:
            root = copy(self)
            root.shards, root._scoped = ScopedShards(self.shards, scope), {}
            root._shows_traces = False  # their counts include other documents' vectors
            if len(self._scoped) >= _MOST_SCOPES:
                self._scoped.clear()
            self._scoped[scope.json] = root  # kept, since only searches of one root share a batch
        return root

    def search(
        self,
        queries: list[CheckedQuery],
        spec: SearchSpec,
        call: Call | None = None,
        budget: AnswerBudget | None = None,
    ) -> list[Answer]:
        """A result for each query, or for as many as fit the `budget`."""
        if spec.explain:
            check_explained(spec.settings.k)
        call = call or Call()
        readable = [self.view.encoding.is_readable(query, spec.query_maxlen) for query in queries]
        if all(readable) and queries:
            return self._search(queries, spec, call, budget)
        kept = list(compress(queries, readable))
        found = iter(self._search(kept, spec, call, budget) if kept else ())
        results = (next(found, None) if each else self._nothing(spec, call) for each in readable)
        return list(takewhile(bool, results))  # type: ignore[arg-type]

    def _search(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call, budget: AnswerBudget | None
    ) -> list[Answer]:
        watch = Stopwatch(call.arrived)
        batcher, find = self._batcher, partial(self._find_together, spec)
        kind = _shareable_kind(spec, call) if batcher and not budget and len(queries) == 1 else None
        if batcher and kind and (text := self._defer(queries[0], spec, call)):
            answer = batcher.find(self, kind, text, call, watch, find)
            tokens = len(text.held[0])
            answer.apply_scale(1 / tokens if spec.normalize else 1.0, spec.min_score)
            return [self._finish(answer, queries[0], spec, tokens, watch)]
        vectors, factors = self._encode(queries, spec, call, watch)
        if batcher and kind and len(vectors[0]) <= _MOST_SHARED_VECTORS:
            answers = [batcher.find(self, kind, vectors[0], call, watch, find)]
        elif spec.offset or spec.group_by:
            pages = (self._find(spec, budget, [query], call, watch) for query in vectors)
            answers = [answer for [answer] in takewhile(bool, pages)]
        else:
            answers = self._find(spec, budget, vectors, call, watch)
        for n, answer in enumerate(answers):
            answer.apply_scale(factors[n], spec.min_score)
            if spec.explain:
                session = self.shards.session(call, spec.settings.allow_partial)
                stored = fetch_vectors(session, answer, call)
                explain(self.view, queries[n], spec, vectors[n], factors[n], answer, stored, call)
                answer.missing_shards = sorted({*answer.missing_shards, *session.missing})
                watch.lap("explain")
            self._finish(answer, queries[n], spec, len(vectors[n]), watch)
        return answers

    def _defer(self, query: CheckedQuery, spec: SearchSpec, call: Call) -> Deferred | None:
        text = self.view.encoding.defer(query, spec.query_maxlen, call, spec.use_cache)
        return text if text and len(text.window.ids) <= _MOST_SHARED_VECTORS else None

    def _find_together(
        self, spec: SearchSpec, queries: list[Query], call: Call, watch: Stopwatch
    ) -> list[Answer]:
        vectors = self.view.encoding.complete(queries, call)
        watch.lap("encode_query")
        return self._find(spec, None, vectors, call, watch)

    def _find(
        self,
        spec: SearchSpec,
        budget: AnswerBudget | None,
        vectors: list[np.ndarray],
        call: Call,
        watch: Stopwatch,
    ) -> list[Answer]:
        """Broadcasts the encoded queries, merges the shards' hits, and fetches the winners."""
        session = self.shards.session(call, spec.settings.allow_partial)
        while True:
            phases = Phases(
                session, len(self.shards.sizes), vectors, spec, self.budgets(spec), watch
            )
            try:
                if spec.offset or spec.group_by:
                    winners, warnings = self._page(phases, spec, call)
                else:
                    winners = phases.merge(phases.broadcast())
                    warnings = phases.warnings()
                winners, count = phases.fetch(winners, call, budget)
                break
            except ShardLost:
                watch.lap("fan_out")
        rounds, missing = phases.traces[:count], sorted(session.missing)
        answers = answers_of(
            winners, phases.fields, rounds, self.view.generation, missing, warnings
        )
        watch.lap("fetch")
        return answers

    def _page(self, phases: Phases, spec: SearchSpec, call: Call) -> Found:
        """`phases` has one query, and gets the traces of the searches that its page takes."""

        def search(own: SearchSpec) -> Found:
            tier = phases.another(own, self.budgets(own))
            hits, _ = tier.fetch(tier.merge(tier.broadcast()), call, None)
            phases.traces = np.hstack([phases.traces, tier.traces])
            return hits, tier.warnings()

        if spec.offset and spec.use_cache and not spec.settings.allow_partial:
            return page_of(self._tiers.cached(search, self.shards, phases.vectors[0]), spec)
        return page_of(search, spec)

    def budgets(self, spec: SearchSpec) -> Budgets:
        return self._budgets(spec.settings, spec.use_defaults, spec.fields != ())

    def rerank(
        self, query: CheckedQuery, given: Candidates, spec: SearchSpec, call: Call | None = None
    ) -> Answer:
        if spec.explain:
            check_explained(len(given.texts or given.ids or ()))
        if given.texts and spec.scope.filter is not None:
            raise InvalidArgument(
                "texts have no metadata to filter on; rerank ids, or give no filter"
            )
        call = call or Call()
        if not self.view.encoding.is_readable(query, spec.query_maxlen):
            return self._nothing(spec, call)
        watch = Stopwatch(call.arrived)
        [vectors], [factor] = self._encode([query], spec, call, watch)
        if given.texts is None:
            ids = given.ids or []
            answer = rank_stored(self.view, self.shards, vectors, ids, spec, call, watch)
        else:
            answer, encoded = rank_texts(self.view, vectors, given.texts, spec, call, watch)
        answer.apply_scale(factor, spec.min_score)
        if spec.explain:
            if given.texts is None:
                stored = fetch_vectors(self.shards.session(call), answer, call)
            else:
                stored = map(encoded, answer.ids)
            explain(self.view, query, spec, vectors, factor, answer, stored, call)
            watch.lap("explain")
        return self._finish(answer, query, spec, len(vectors), watch)

    def get(
        self, ids: Iterable[str], vectors: bool = False, call: Call | None = None
    ) -> list[Document | None]:
        wanted, call = check_ids(ids, vectors), call or Call()
        session, fields = self.shards.session(call), FieldSelection(vectors=vectors)
        distinct = list(dict.fromkeys(wanted))
        results = session.get(dict.fromkeys(nonempty(self.shards), distinct), None, fields)
        held = Hits.of(Reply(shard, np.arange(1), own) for shard, own in results.items())
        where = {id_: at for at, id_ in enumerate(held.ids)}
        found = held.take(np.array([where[id_] for id_ in wanted if id_ in where], np.int64))
        Fetch(session, fields, call).read_checked(found)
        documents = iter(documents_of(found, fields))
        return [next(documents) if id_ in where else None for id_ in wanted]

    def count(self, filter_: Filter | None, call: Call | None = None) -> int:
        session = self.shards.session(call or Call())
        return sum(session.count(nonempty(self.shards), filter_).values())

    def _nothing(self, spec: SearchSpec, call: Call) -> Answer:
        rounds = empty_traces(1, 0, len(self.shards.sizes))
        [answer] = answers_of(Hits.of([]), NO_FIELDS, rounds, self.view.generation)
        answer.warnings, answer.shows_trace = [UNREADABLE], spec.trace and self._shows_traces
        answer.traces = aggregate(answer.traces, 0, Stopwatch(call.arrived))
        return answer

    def _finish(
        self, answer: Answer, query: CheckedQuery, spec: SearchSpec, tokens: int, watch: Stopwatch
    ) -> Answer:
        if idle := ignored_option_warnings(spec, isinstance(query, str)):
            answer.warnings = [*answer.warnings, *idle]
        answer.traces = aggregate(answer.traces, tokens, watch)
        answer.shows_trace = spec.trace and self._shows_traces
        return answer

    def _encode(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call, watch: Stopwatch
    ) -> tuple[list[np.ndarray], list[float]]:
        """The vectors to search, and what their scores are to be multiplied by."""
        vectors, factors = [], []
        encode = self.view.encoding.encode_readable
        for encoded in encode(queries, spec.query_maxlen, call, spec.use_cache):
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


def _shareable_kind(spec: SearchSpec, call: Call) -> tuple | None:
    """What a search must have in common with the others of a batch. None if it must run alone."""
    settings, (filter_, ids) = spec.settings, spec.scope
    if call.niceness:
        return None
    if spec.explain or spec.offset or spec.group_by or settings.allow_partial or ids is not None:
        return None
    return settings, spec.use_defaults, spec.fields, filter_ and filter_.json
