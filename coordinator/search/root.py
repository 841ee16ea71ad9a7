"""Searches one view of an index over all of its shards: encode, broadcast, merge, fetch."""

from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import compress, takewhile

import numpy as np

from coordinator.diagnostics.explain import explain, fetch_vectors
from coordinator.search.answer import Answer, answers_of
from coordinator.search.batching import Batcher
from coordinator.search.budgets import Budgets, plan_budgets
from coordinator.search.call import Call
from coordinator.search.encoding import UNREADABLE, bring_into_range
from coordinator.search.fetch import AnswerBudget, Fetch, documents_of
from coordinator.search.merge import Hits, Reply, merged_warnings
from coordinator.search.phases import Phases, ShardLost
from coordinator.search.reranking import rank_stored, rank_texts
from coordinator.search.shards import Shards, nonempty
from coordinator.search.traces import Stopwatch, aggregate
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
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
_ALWAYS_TAKEN = 512  # a query may have this many vectors in any index
_MOST_PROBED = 2**31  # past those, the limit on its vectors times the index's centroids


class RootSearcher:
    """The root of a search, whose leaves are shards in this process or in others. Thread-safe."""

    def __init__(self, view: IndexView, shards: Shards, batcher: Batcher | None = None) -> None:
        self.view, self.shards, self._batcher = view, shards, batcher
        self._budgets = lru_cache(maxsize=256)(partial(plan_budgets, view.defaults, shards.sizes))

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
        vectors, factors = self._encode(queries, spec, call, watch)
        if self._batcher and not budget and (kind := _shareable_kind(vectors, spec, call)):
            find = partial(self._find, spec, None)
            answers = [self._batcher.find(self, kind, vectors[0], call, watch, find)]
        else:
            answers = self._find(spec, budget, vectors, call, watch)
        for n, answer in enumerate(answers):
            if spec.explain:
                session = self.shards.session(call, spec.settings.allow_partial)
                stored = fetch_vectors(session, answer, call)
                explain(self.view, queries[n], spec, vectors[n], factors[n], answer, stored, call)
                answer.missing_shards = sorted({*answer.missing_shards, *session.missing})
                watch.lap("explain")
            _finish(answer, queries[n], spec, len(vectors[n]), factors[n], watch)
        return answers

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
                hits = phases.broadcast()
                winners = phases.merge(hits)
                winners, count = phases.fetch(winners, call, budget)
                break
            except ShardLost:
                watch.lap("fan_out")
        # A partial search has no warnings, since the missing shards may hold what the others lack.
        missing, filter_ = sorted(session.missing), spec.scope.filter
        warnings = merged_warnings(filter_, phases.replies) if filter_ and not missing else []
        rounds, generation = phases.traces[:count], self.view.generation
        answers = answers_of(winners, phases.fields, rounds, generation, missing, warnings)
        watch.lap("fetch")
        return answers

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
            session, ids = self.shards.session(call), given.ids or []
            answer = rank_stored(self.view, self.shards, vectors, ids, spec, call, watch)
            stored = fetch_vectors(session, answer, call)
        else:
            answer, stored = rank_texts(self.view, vectors, given.texts, spec, call, watch)
        if spec.explain:
            explain(self.view, query, spec, vectors, factor, answer, stored, call)
            watch.lap("explain")
        return _finish(answer, query, spec, len(vectors), factor, watch)

    def get(
        self, ids: Iterable[str], vectors: bool = False, call: Call | None = None
    ) -> list[Document | None]:
        wanted, call = check_ids(ids, vectors), call or Call()
        session, fields = self.shards.session(call), FieldSelection(vectors=vectors)
        distinct = list(dict.fromkeys(wanted))
        results = session.get(dict.fromkeys(nonempty(self.shards), distinct), fields)
        held = Hits.of(Reply(shard, np.arange(1), own) for shard, own in results.items())
        where = {id_: at for at, id_ in enumerate(held.ids)}
        found = held.take(np.array([where[id_] for id_ in wanted if id_ in where], np.int64))
        Fetch(session, fields, call).read_checked(found)
        documents = iter(documents_of(found))
        return [next(documents) if id_ in where else None for id_ in wanted]

    def _nothing(self, spec: SearchSpec, call: Call) -> Answer:
        rounds = empty_traces(1, 0, len(self.shards.sizes))
        [answer] = answers_of(Hits.of([]), NO_FIELDS, rounds, self.view.generation)
        answer.warnings, answer.shows_trace = [UNREADABLE], spec.trace
        answer.traces = aggregate(answer.traces, 0, Stopwatch(call.arrived))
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


def _shareable_kind(vectors: list[np.ndarray], spec: SearchSpec, call: Call) -> tuple | None:
    """What a search must have in common with the others of a batch. None if it must run alone."""
    settings, (filter_, ids) = spec.settings, spec.scope
    if len(vectors) > 1 or len(vectors[0]) > _MOST_SHARED_VECTORS or call.niceness:
        return None
    if spec.explain or settings.allow_partial or ids is not None:
        return None
    return settings, spec.use_defaults, spec.fields, filter_ and filter_.json


def _finish(
    answer: Answer,
    query: CheckedQuery,
    spec: SearchSpec,
    tokens: int,
    factor: float,
    watch: Stopwatch,
) -> Answer:
    if factor != 1:
        answer.scores = [score * factor for score in answer.scores]
    if idle := ignored_option_warnings(spec, isinstance(query, str)):
        answer.warnings = [*answer.warnings, *idle]
    answer.traces, answer.shows_trace = aggregate(answer.traces, tokens, watch), spec.trace
    return answer
