"""The one search path: encode, broadcast, merge, fetch. A snapshot is one generation."""

from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np

from coordinator.call import Call
from coordinator.defaults import with_defaults
from coordinator.hits import make_hits
from coordinator.merge import Winner, merge
from coordinator.norms import bring_into_range
from coordinator.rounds import LostMidway, Rounds
from coordinator.shards import Shards
from coordinator.shares import divide
from coordinator.traces import Stopwatch, aggregate
from coordinator.view import View
from latefleet.requests import Candidates, CheckedQuery, SearchSpec, check_ids
from latefleet.results import Document, RetrievalTrace, SearchResult


class Snapshot:
    """Thread-safe. Its shards are in this process, or in others."""

    def __init__(self, view: View, shards: Shards) -> None:
        self.view, self.shards = view, shards
        self._shares = lru_cache(maxsize=256)(partial(divide, sizes=shards.sizes))

    def search(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call | None = None
    ) -> list[SearchResult]:
        if not queries:
            return []
        settings = spec.settings
        if spec.use_defaults and self.view.defaults:
            settings = with_defaults(settings, self.view.defaults)
        call = call or Call()
        call.allow_partial, call.missing = settings.allow_partial, {}
        watch = Stopwatch(call.arrived)
        vectors, factors = self._encode(queries, spec)
        watch.lap("encode_query")
        while True:
            try:
                shares = self._shares(settings)
                rounds = Rounds(self.shards, vectors, settings, spec, shares, call, watch)
                documents = rounds.fetch()
                break
            except LostMidway:
                watch.lap("fan_out")
        pairs = zip(rounds.winners, factors, strict=True)
        hits = [make_hits(winners, factor, documents, spec.fields) for winners, factor in pairs]
        watch.lap("fetch")
        shards, generation = len(self.shards.sizes), self.view.generation
        return [
            SearchResult(
                hits[n],
                aggregate(rounds.answers[n], shards, len(query), watch),
                generation,
                sorted(call.missing),
            )
            for n, query in enumerate(vectors)
        ]

    def rerank(
        self, query: CheckedQuery, given: Candidates, spec: SearchSpec, call: Call | None = None
    ) -> SearchResult:
        call = call or Call()
        watch = Stopwatch(call.arrived)
        [vectors], [factor] = self._encode([query], spec)
        watch.lap("encode_query")
        if given.texts is not None:
            winners, documents, trace = self._score_texts(vectors, given.texts, watch)
            unknown = []
        else:
            ids = list(dict.fromkeys(given.ids or ()))
            replies = self.shards.rescore({n: [(vectors, ids)] for n in self._holders()}, call)
            watch.lap("fan_out")
            answers = {shard: result for shard, [result] in replies.items()}
            winners = merge([answers], len(ids))
            documents = {d.id: d for result in answers.values() for d in result.documents if d}
            unknown = [id_ for id_ in ids if id_ not in documents]
            watch.lap("merge")
            trace = aggregate([answers], len(self.shards.sizes), len(vectors), watch)
        hits = make_hits(winners[: spec.settings.k], factor, documents, spec.fields)
        return SearchResult(hits, trace, self.view.generation, unknown_ids=unknown)

    def get(
        self, ids: Iterable[str], vectors: bool = False, call: Call | None = None
    ) -> list[Document | None]:
        wanted = check_ids(ids, vectors)
        asks = dict.fromkeys(self._holders(), wanted)
        answers = self.shards.get(asks, call or Call(), vectors).values()
        return [next((found[n] for found in answers if found[n]), None) for n in range(len(wanted))]

    def _holders(self) -> list[int]:
        return [shard for shard, size in enumerate(self.shards.sizes) if size.documents]

    def _encode(
        self, queries: list[CheckedQuery], spec: SearchSpec
    ) -> tuple[list[np.ndarray], list[float]]:
        """The vectors to search, and what their scores are to be multiplied by."""
        vectors, factors = [], []
        for encoded in self.view.encoding.encode(queries, spec.query_maxlen):
            query, factor = bring_into_range(encoded)
            vectors.append(query)
            factors.append(factor / len(query) if spec.normalize else factor)
        return vectors, factors

    def _score_texts(
        self, query: np.ndarray, texts: list[str], watch: Stopwatch
    ) -> tuple[list[Winner], dict[str, Document], RetrievalTrace]:
        """A text's id is its position. Its vectors are scored as encoded, with no compression."""
        truncate = self.view.index.manifest.build.get("truncate")
        scores, count = [], 0
        for vectors in self.view.encoding.encode_documents(texts, truncate):
            scores.append(float((vectors @ query.T).max(axis=0).sum()) if len(vectors) else 0.0)
            count += len(vectors)
        watch.ms["encode_documents"] = 0.0
        watch.lap("encode_documents")
        trace = aggregate([], 0, len(query), watch)
        trace.rescored_docs, trace.vectors_rescored = len(texts), count
        order = sorted(range(len(texts)), key=lambda at: -scores[at])
        documents = {str(at): Document(str(at), text) for at, text in enumerate(texts)}
        return [(str(at), scores[at], 0) for at in order], documents, trace
