"""The one search path: encode, broadcast, merge, fetch. A snapshot is one generation."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from coordinator.call import Call
from coordinator.defaults import with_defaults
from coordinator.hits import make_hits
from coordinator.insight.explain import explain, fetch_vectors
from coordinator.merge import Winner, merge
from coordinator.norms import bring_into_range
from coordinator.rounds import LostMidway, Rounds
from coordinator.shards import Shards
from coordinator.shares import ShardSize, divide
from coordinator.traces import Stopwatch, aggregate
from coordinator.view import View
from latefleet.requests import CheckedQuery, check_ids
from latefleet.results import Document, SearchResult
from latefleet.settings import SearchSettings
from latefleet.specs import Candidates, SearchSpec, check_explained


class Snapshot:
    """Thread-safe. Its shards are in this process, or in others."""

    def __init__(self, view: View, shards: Shards) -> None:
        self.view, self.shards = view, shards
        self._divided = lru_cache(maxsize=256)(partial(_divide, view.defaults, shards.sizes))

    def search(
        self, queries: list[CheckedQuery], spec: SearchSpec, call: Call | None = None
    ) -> list[SearchResult]:
        if not queries:
            return []
        if spec.explain:
            check_explained(spec.settings.k)
        call = call or Call()
        watch = Stopwatch(call.arrived)
        vectors, factors = self._encode(queries, spec)
        watch.lap("encode_query")
        rounds, documents = self.rounds(vectors, spec, call, watch)
        pairs = zip(rounds.winners, factors, strict=True)
        hits = [make_hits(winners, factor, documents, spec.fields) for winners, factor in pairs]
        watch.lap("fetch")
        if spec.explain:
            for n, query in enumerate(queries):
                stored = fetch_vectors(self.shards, rounds.winners[n], call)
                explain(self.view, query, spec, vectors[n], factors[n], hits[n], stored)
            watch.lap("explain")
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
        call = call or Call()
        watch = Stopwatch(call.arrived)
        [vectors], [factor] = self._encode([query], spec)
        watch.lap("encode_query")
        if given.texts is not None:
            winners, documents, count = self._score_texts(vectors, given.texts, spec.explain)
            watch.lap("encode_documents")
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
        winners = winners[: spec.settings.k]
        hits = make_hits(winners, factor, documents, spec.fields)
        if spec.explain:
            encoded = [documents[hit.id] for hit in hits] if given.texts else None
            stored = encoded or fetch_vectors(self.shards, winners, call)
            explain(self.view, query, spec, vectors, factor, hits, stored)
            watch.lap("explain")
        if given.texts is None:
            trace = aggregate([answers], len(self.shards.sizes), len(vectors), watch)
        else:
            trace = aggregate([], 0, len(vectors), watch)
            trace.rescored_docs, trace.vectors_rescored = len(given.texts), count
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
        self, query: np.ndarray, texts: list[str], keeps_vectors: bool
    ) -> tuple[list[Winner], dict[str, Document], int]:
        """A text's id is its position. Its vectors are scored as encoded, with no compression."""
        truncate = self.view.index.manifest.build.get("truncate")
        scores, documents, count = [], {}, 0
        for at, vectors in enumerate(self.view.encoding.encode_documents(texts, truncate)):
            documents[str(at)] = Document(
                str(at), texts[at], {}, vectors if keeps_vectors else None
            )
            similarities = np.einsum(
                "sd,qd->sq", vectors, query
            )  # BLAS would leave threads spinning
            scores.append(float(similarities.max(axis=0).sum()) if len(vectors) else 0.0)
            count += len(vectors)
        order = sorted(range(len(texts)), key=lambda at: -scores[at])
        return [(str(at), scores[at], 0) for at in order], documents, count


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
