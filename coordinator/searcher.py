"""The one search path: encode, broadcast, merge, fetch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self, Unpack

import numpy as np

from coordinator.encoding import QueryEncoding
from coordinator.merge import Round, Winner, finalists, has_estimates, merge, wholly_taken
from coordinator.scaling import bring_into_range
from coordinator.shards import Finalists, LocalShards, Shards
from coordinator.shares import could_do_better, divide, wants_shortlists
from coordinator.traces import Stopwatch, aggregate
from latefleet.errors import DamagedIndex
from latefleet.requests import (
    CheckedQuery,
    Query,
    SearchOptions,
    check_ids,
    check_queries,
    check_query,
    check_query_maxlen,
)
from latefleet.results import Document, Hit, SearchResult, ShardResult
from latefleet.settings import SearchSettings
from latefleet.status import Status

_Documents = dict[str, Document]


class Searcher:
    """Searches one generation of an index. Thread-safe.

    `open` puts the shards in this process. A server gives it shards in other processes.
    """

    def __init__(self, index: Status, shards: Shards, encoding: QueryEncoding) -> None:
        self._index = index
        self._shards = shards
        self._encoding = encoding
        self._shares = lru_cache(maxsize=256)(partial(divide, sizes=shards.sizes))

    @classmethod
    def open(
        cls,
        index: str | Path,
        shards: int = 1,
        *,
        generation: int | None = None,
        device: str = "cpu",
        model: str | None = None,
        threads: int | None = None,
    ) -> Self:
        """`model` says where the index's checkpoint is now, and `threads` is the encoder's."""
        from latefleet.index.devices import choose_device
        from latefleet.index.layout import split
        from latefleet.index.reader import Index
        from shard_worker.shard import Shard

        opened = Index.open(index, generation)
        if choose_device(device) == "cpu":  # warns once, not once a shard
            device = "cpu"
        encoding = QueryEncoding(opened.dim, opened.encoder, model, threads, device)
        loaded = [Shard(opened, ranges, device, 1 / shards) for ranges in split(opened, shards)]
        return cls(Status.of_index(opened), LocalShards(loaded, opened.generation), encoding)

    def search(
        self,
        query: Query,
        k: int = 10,
        *,
        query_maxlen: int | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        """The best `k` documents for a text, or for a [tokens, dim] array of query vectors."""
        return self.run([check_query(query)], SearchSettings(k, **options), query_maxlen)[0]

    def search_batch(
        self,
        queries: Iterable[Query],
        k: int = 10,
        *,
        query_maxlen: int | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[SearchResult]:
        """One result for each query."""
        return self.run(check_queries(queries), SearchSettings(k, **options), query_maxlen)

    def run(
        self,
        queries: list[CheckedQuery],
        settings: SearchSettings,
        query_maxlen: int | None = None,
        arrived: float | None = None,
    ) -> list[SearchResult]:
        """Searches checked queries. `arrived` is the `perf_counter` at which they were queued."""
        check_query_maxlen(query_maxlen)
        if not queries:
            return []
        watch = Stopwatch(arrived)
        vectors, factors = [], []
        for encoded in self._encoding.encode(queries, query_maxlen):
            query, factor = bring_into_range(encoded)
            vectors.append(query)
            factors.append(factor)
        watch.lap("encode_query")
        shares = self._shares(settings)
        shortlist = wants_shortlists(settings, shares)
        rounds, winners = self._rank(vectors, settings, shares, shortlist, watch)
        if shortlist and any(map(has_estimates, rounds)):
            documents = self._rescore(vectors, rounds, settings.k, watch)
            winners = [merge(each[-1:], settings.k) for each in rounds]
            watch.lap("merge")
        else:
            documents = self._fetch(winners)
        hits = [_hits(*each, documents) for each in zip(winners, factors, strict=True)]
        watch.lap("fetch")
        shards, generation = len(self._shards.sizes), self._index.generation
        return [
            SearchResult(hits[n], aggregate(rounds[n], shards, len(query), watch), generation)
            for n, query in enumerate(vectors)
        ]

    def get(self, ids: Iterable[str]) -> list[Document | None]:
        """Each id's document, or None where the index has none."""
        wanted = check_ids(ids)
        holders = [shard for shard, size in enumerate(self._shards.sizes) if size.documents]
        answers = self._shards.get(dict.fromkeys(holders, wanted)).values()
        return [next((found[n] for found in answers if found[n]), None) for n in range(len(wanted))]

    def status(self) -> Status:
        return replace(self._index, shards=self._shards.status())

    def _rank(
        self,
        vectors: list[np.ndarray],
        settings: SearchSettings,
        shares: Mapping[int, SearchSettings],
        shortlist: bool,
        watch: Stopwatch,
    ) -> tuple[list[list[Round]], list[list[Winner]]]:
        """Each query's rounds of answers, and its winners."""
        asks = {shard: (vectors, share) for shard, share in shares.items()}
        replies = self._shards.search(asks, shortlist)
        watch.lap("fan_out")
        rounds, winners = [], []
        again: dict[int, list[int]] = {}  # shard to the queries that it may hold more hits for
        for n in range(len(vectors)):
            answers = {shard: results[n] for shard, results in replies.items()}
            rounds.append([answers])
            winners.append(merge(rounds[n], settings.k))
            for shard in wholly_taken(answers, winners[n], shares) if len(shares) > 1 else ():
                size = self._shards.sizes[shard]
                if could_do_better(answers[shard], shares[shard], settings, size):
                    again.setdefault(shard, []).append(n)
        watch.lap("merge")
        if again:
            asks = {shard: ([vectors[n] for n in ns], settings) for shard, ns in again.items()}
            second = _by_query(again, self._shards.search(asks, shortlist))
            watch.lap("fan_out")
            for n, answers in second.items():
                rounds[n].append(answers)
                winners[n] = merge(rounds[n], settings.k)
            watch.lap("merge")
        return rounds, winners

    def _rescore(
        self, vectors: list[np.ndarray], rounds: list[list[Round]], k: int, watch: Stopwatch
    ) -> _Documents:
        """Adds to each query a round with its finalists' scores. Their documents come along."""
        asks: dict[int, Finalists] = {}
        asked: dict[int, list[int]] = {}
        for n, query in enumerate(vectors):
            for shard, ids in finalists(rounds[n], k).items():
                asks.setdefault(shard, []).append((query, ids))
                asked.setdefault(shard, []).append(n)
        watch.lap("merge")
        replies = self._shards.rescore(asks)
        watch.lap("fan_out")
        last = _by_query(asked, {shard: results for shard, (results, _) in replies.items()})
        for n, each in enumerate(rounds):
            each.append(last[n])
        return {each.id: each for _, documents in replies.values() for each in documents if each}

    def _fetch(self, winners: list[list[Winner]]) -> _Documents:
        wanted: dict[int, list[str]] = {}
        for ranking in winners:
            for identifier, _, shard in ranking:
                wanted.setdefault(shard, []).append(identifier)
        replies = self._shards.get(wanted)
        return {each.id: each for documents in replies.values() for each in documents if each}


def _by_query(
    asked: dict[int, list[int]], replies: dict[int, list[ShardResult]]
) -> dict[int, Round]:
    """`asked` lists, by shard, the queries that its replies are to."""
    rounds: dict[int, Round] = {}
    for shard, results in replies.items():
        for n, result in zip(asked[shard], results, strict=True):
            rounds.setdefault(n, {})[shard] = result
    return rounds


def _hits(winners: list[Winner], factor: float, documents: _Documents) -> list[Hit]:
    hits = []
    for identifier, score, shard in winners:
        if (document := documents.get(identifier)) is None:
            raise DamagedIndex(f"shard {shard} ranked {identifier!r} but does not hold it")
        hits.append(Hit(identifier, score * factor, document.text, document.metadata))
    return hits
