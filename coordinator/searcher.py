"""Searches and changes an index in this process, with no cluster."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from coordinator.diagnostics.why import why
from coordinator.scans.generations import view_at
from coordinator.scans.pages import read_page
from coordinator.search.call import Call
from coordinator.search.encoding import QueryEncoding
from coordinator.search.fetch import documents_of
from coordinator.search.root import RootSearcher
from coordinator.search.shards import LocalShards
from coordinator.search.view import IndexView
from latefleet.api.explanations import Verdict
from latefleet.api.filters import Filter
from latefleet.api.requests import (
    Query,
    check_ids,
    check_queries,
    check_query,
    check_query_maxlen,
    check_texts,
)
from latefleet.api.results import Compaction, Document, SearchResult, WriteResult
from latefleet.api.scans import Page, Scan, ScanOptions, ScanSpec, scan_spec
from latefleet.api.specs import check_candidates, check_reached, rerank_spec, search_spec
from latefleet.api.status import Status
from latefleet.api.writes import NewDocument, check_deletion
from latefleet.devices import choose_device
from latefleet.index.leases import Lease
from latefleet.index.reader import Index
from latefleet.index.updates.editor import LocalEditor
from latefleet.v1.keywords import RerankOptions, SearchOptions
from shard_worker.cache import ShardCache, report


class Searcher:
    """Thread-safe. It stays at one generation until it writes, or is refreshed."""

    def __init__(self, view: IndexView, shards: list[ShardCache]) -> None:
        self._shards = shards
        self._editor = LocalEditor(
            view.index, lambda spec: self.root.view.encoding.encoder(spec), self._preload
        )
        self._refreshing = threading.Lock()
        self._switch_to(view)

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
        """`model` says where the index's checkpoint is now, and `threads` sizes the encoder."""
        opened = Index.open(index, generation)
        if choose_device(device) == "cpu":  # warns here, rather than once for each shard
            device = "cpu"
        encoding = QueryEncoding(opened.dim, opened.encoder, model, threads, device)
        loaded = [ShardCache(opened, 0, shards, device, 1 / max(1, shards))]
        loaded += [ShardCache(opened, n, shards, device, 1 / shards) for n in range(1, shards)]
        return cls(IndexView.of(opened, encoding), loaded)

    def search(self, query: Query, k: int = 10, **options: Unpack[SearchOptions]) -> SearchResult:
        """The best `k` documents for a text, or for a [tokens, dim] array of query vectors."""
        spec = search_spec(k, **options)
        return self._root_at(spec.min_generation).search([check_query(query)], spec)[0].result()

    def search_batch(
        self, queries: Iterable[Query], k: int = 10, **options: Unpack[SearchOptions]
    ) -> list[SearchResult]:
        """One result for each query."""
        spec = search_spec(k, **options)
        answers = self._root_at(spec.min_generation).search(check_queries(queries), spec)
        return [answer.result() for answer in answers]

    def rerank(
        self,
        query: Query,
        ids: Iterable[str] | None = None,
        *,
        texts: Iterable[str] | None = None,
        k: int | None = None,
        **options: Unpack[RerankOptions],
    ) -> SearchResult:
        """Orders stored documents, or else texts, by MaxSim."""
        spec, given = rerank_spec(k, **options), check_candidates(ids, texts)
        return self._root_at(spec.min_generation).rerank(check_query(query), given, spec).result()

    def why(self, query: Query, id: str, k: int = 10, **options: Unpack[SearchOptions]) -> Verdict:
        """Says which stage of that search loses a document, and what would find it."""
        spec, [wanted] = search_spec(k, **options), check_ids([id])
        return why(self._root_at(spec.min_generation), check_query(query), wanted, spec, Call())

    def encode(
        self, queries: Iterable[str], *, query_maxlen: int | None = None
    ) -> list[np.ndarray]:
        """The float32 [tokens, dim] vectors that each text is searched with."""
        check_query_maxlen(query_maxlen)
        return self.root.view.encoding.encode(check_texts(queries), query_maxlen)

    def get(self, ids: Iterable[str], *, vectors: bool = False) -> list[Document | None]:
        """Each id's document, or None where the index has none."""
        return self.root.get(ids, vectors)

    def count(self, filter: Mapping[str, Any] | None = None, *, min_generation: int = 0) -> int:
        """How many documents pass the filter."""
        spec = search_spec(1, filter=filter, min_generation=min_generation)
        return self._root_at(spec.min_generation).count(spec.scope.filter)

    def scan(self, filter: Mapping[str, Any] | None = None, **options: Unpack[ScanOptions]) -> Scan:
        """The documents that pass the filter, in the order of ids, all from one generation."""
        spec = scan_spec(filter, **options)
        root = self._root_at(spec.least_generation)
        if spec.cursor:
            root = self._root_of(view_at(root.view, spec.cursor))
        lease = Lease(root.view.index.store, root.view.base_index.generation)
        lease.renew()

        def read(place: ScanSpec) -> Page:
            hits, cursor, done = read_page(root, place, Call())
            if done:
                lease.close()
            return Page(documents_of(hits, place.selection), cursor, done)

        weakref.finalize(read, lease.close)
        return Scan(spec, read)

    def upsert(self, documents: Iterable[NewDocument]) -> WriteResult:
        """Adds or replaces all of the documents, or none."""
        result = self._editor.upsert(documents)
        self._refresh(quick=True)
        return result

    def update(self, patches: Iterable[Mapping[str, Any]]) -> WriteResult:
        """Merges each patch into the metadata of its id. A value of None removes its key."""
        result = self._editor.update(patches)
        self._refresh(quick=True)
        return result

    def delete(
        self, ids: Iterable[str] | None = None, *, filter: Mapping[str, Any] | None = None
    ) -> WriteResult:
        """Deletes those ids, or all documents that pass a filter. An unknown id is no error."""
        if isinstance(doomed := check_deletion(ids, filter), Filter):
            result = self._editor.delete_matching(doomed)
        else:
            result = self._editor.delete(doomed)
        self._refresh(quick=True)
        return result

    def compact(self, *, drop_previous: bool = False) -> Compaction:
        result = self._editor.compact(drop_previous=drop_previous)
        self.refresh()
        return result

    def set_defaults(self, defaults: Mapping[str, Any]) -> Status:
        """Stores the settings that searches use where they give none."""
        self._editor.set_defaults(defaults)
        self.refresh()
        return self.status()

    def refresh(self) -> int:
        """Moves to the newest generation, and returns it."""
        return self._refresh(quick=False)

    def _refresh(self, quick: bool) -> int:
        with self._refreshing:
            view = self.root.view
            index = view.index.newest(self._editor.index, quick=quick)
            if self._editor.is_maintaining and view.advanced(index).index is index:
                self._switch_to(view.advanced(index))  # keeps the old base while the new loads
            elif index is not view.base_index:
                self._switch_to(IndexView.of(index, view.encoding.following(index)))
                for cache in self._shards:
                    cache.drop_unused(0)
            return index.generation

    def close(self) -> None:
        """Waits for any compaction that its writes began."""
        self._editor.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def status(self) -> Status:
        rows = tuple(map(report, self._shards))
        return replace(self.root.view.status, replicas=1, shards=rows)

    def _root_at(self, min_generation: int) -> RootSearcher:
        if min_generation > self.root.view.generation:
            check_reached(min_generation, self.refresh())
        return self.root

    def _switch_to(self, view: IndexView) -> None:
        shards = [cache.activate(view.key, view.index) for cache in self._shards]
        self.root = RootSearcher(view, LocalShards(shards))

    def _root_of(self, view: IndexView) -> RootSearcher:
        return RootSearcher(view, LocalShards([c.get(view.key, view.index) for c in self._shards]))

    def _preload(self, index: Index) -> None:
        for cache in self._shards:
            cache.get(index.view_key(index), index)
