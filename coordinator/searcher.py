"""The one search path: encode, broadcast, merge, fetch."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self, Unpack

from coordinator.call import Call
from coordinator.encoding import QueryEncoding
from coordinator.merge import Winner
from coordinator.norms import bring_into_range
from coordinator.rounds import LostMidway, Rounds
from coordinator.shards import LocalShards, Shards
from coordinator.shares import divide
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
from latefleet.results import Document, Hit, SearchResult
from latefleet.settings import SearchSettings
from latefleet.status import Status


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
        call: Call | None = None,
    ) -> list[SearchResult]:
        """Searches checked queries."""
        check_query_maxlen(query_maxlen)
        if not queries:
            return []
        call = call or Call()
        call.allow_partial, call.missing = settings.allow_partial, {}
        watch = Stopwatch(call.arrived)
        vectors, factors = [], []
        for encoded in self._encoding.encode(queries, query_maxlen):
            query, factor = bring_into_range(encoded)
            vectors.append(query)
            factors.append(factor)
        watch.lap("encode_query")
        while True:
            try:
                rounds = Rounds(
                    self._shards, vectors, settings, self._shares(settings), call, watch
                )
                documents = rounds.fetch()
                break
            except LostMidway:
                watch.lap("fan_out")
        hits = [_hits(*each, documents) for each in zip(rounds.winners, factors, strict=True)]
        watch.lap("fetch")
        shards, generation = len(self._shards.sizes), self._index.generation
        return [
            SearchResult(
                hits[n],
                aggregate(rounds.answers[n], shards, len(query), watch),
                generation,
                sorted(call.missing),
            )
            for n, query in enumerate(vectors)
        ]

    def get(self, ids: Iterable[str], call: Call | None = None) -> list[Document | None]:
        """Each id's document, or None where the index has none."""
        wanted = check_ids(ids)
        holders = [shard for shard, size in enumerate(self._shards.sizes) if size.documents]
        answers = self._shards.get(dict.fromkeys(holders, wanted), call or Call()).values()
        return [next((found[n] for found in answers if found[n]), None) for n in range(len(wanted))]

    def status(self) -> Status:
        return replace(self._index, replicas=1, shards=self._shards.status())


def _hits(winners: list[Winner], factor: float, documents: dict[str, Document]) -> list[Hit]:
    hits = []
    for identifier, score, shard in winners:
        if (document := documents.get(identifier)) is None:
            raise DamagedIndex(f"shard {shard} ranked {identifier!r} but does not hold it")
        hits.append(Hit(identifier, score * factor, document.text, document.metadata))
    return hits
