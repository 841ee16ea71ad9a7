"""One shard: some document ranges of an index, the writes since, and a back end for them."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from time import perf_counter

import numpy as np

from latefleet.api.filters import Filter
from latefleet.api.settings import SearchSettings
from latefleet.api.shard_results import Detail, ShardResults
from latefleet.api.specs import ALL_FIELDS, EVERYTHING, FieldSelection, Scope
from latefleet.api.traces import COLUMN, LATENCY
from latefleet.index.derived import bitsets
from latefleet.index.derived.postings import RowRange, invert
from latefleet.index.metadata import matching
from latefleet.index.partition import DocumentRange
from latefleet.index.reader import Index
from latefleet.index.rows import Rows, latest
from shard_worker.backends import open_backend
from shard_worker.cascade import Backend, TopDocs
from shard_worker.diagnosis import last_stage
from shard_worker.documents import recent_writes
from shard_worker.documents.document_map import DocumentMap
from shard_worker.documents.document_set import DocumentSet, filtered
from shard_worker.documents.field_reader import read_fields
from shard_worker.documents.scan import next_numbers
from shard_worker.passages import best_passages, row_settings, search_documents
from shard_worker.plan import Plan, Size, make_plan, plan_for_filter, widened

_MAX_CACHED_FILTERS = 32
_FILTER, _VECTORS, _BYTES = COLUMN["filter"], COLUMN["vectors_rescored"], COLUMN["bytes_read"]
_HOST = COLUMN["host"]


class Shard:
    """An immutable, thread-safe view of a shard. On a GPU it uses `gpu_share` of the memory."""

    def __init__(
        self,
        index: Index,
        ranges: Sequence[DocumentRange],
        device: str = "cpu",
        gpu_share: float = 1.0,
    ) -> None:
        """Loads the segments only. `with_writes` applies the write-ahead log."""
        base = DocumentMap.open(index, ranges)
        self._base_backend, self.device = open_backend(base, index, device, gpu_share)
        self._loaded, self._bytes_per_vector = len(base.slices), base.bytes_per_vector
        self._share = min(1, max(1, base.documents) / max(1, index.manifest.documents))
        self._set_documents(base, self._base_backend)

    def with_writes(self, changes: Sequence[Rows], shard_number: int, shards: int) -> "Shard":
        """A later view, with these writes applied. It shares all unchanged data with this one."""
        if not changes:
            return self
        shard, document_map, backend = copy(self), self.document_map, self._backend
        rows = changes[0] if len(changes) == 1 else latest(changes, document_map.codebook)
        document_map = document_map.without(document_map.find(rows.ids))
        if (own := recent_writes.owned(rows, shard_number, shards)).count:
            added = recent_writes.extend(document_map, self._loaded, own)
            document_map = document_map.with_tail(self._loaded, added)
            backend = self._base_backend.extended(document_map, added)
        if document_map is self.document_map:
            return self
        shard._set_documents(document_map, backend)
        return shard

    @property
    def vectors(self) -> int:
        return self.document_map.live_vectors

    def search(
        self, query: np.ndarray, settings: SearchSettings, scope: Scope = EVERYTHING
    ) -> ShardResults:
        """`query` is finite, C-contiguous float32 [tokens, dim]."""
        return self.search_batch((query,), settings, scope)

    def document_set(self, scope: Scope) -> DocumentSet:
        scoped = self._live
        if scope.filter is not None:
            key = scope.filter.json
            if (cached := self._filter_cache.get(key)) is None:
                if len(self._filter_cache) >= _MAX_CACHED_FILTERS:
                    self._filter_cache.clear()
                cached = self._filter_cache[key] = filtered(self.document_map, scope.filter)
            scoped = cached
        return scoped if scope.ids is None else scoped.listed(scope.ids)

    def search_batch(
        self,
        queries: Sequence[np.ndarray],
        settings: SearchSettings,
        scope: Scope = EVERYTHING,
        detail: Detail = Detail.SCORES,
        selection: FieldSelection = ALL_FIELDS,
        traced_id: str | None = None,
    ) -> ShardResults:
        """Searches one query or more. A GPU always returns exact scores, never estimates.

        `traced_id` is an id whose last stage is reported. It needs one query, and must be in scope.
        """
        started = perf_counter()
        scoped = self._live if scope is EVERYTHING else self.document_set(scope)
        filter_ms, is_scoped = (perf_counter() - started) * 1e3, scope is not EVERYTHING
        if self.document_map.has_passages:
            search = partial(self._search_rows, is_scoped=is_scoped)
            found = search_documents(search, self._score_rows, queries, settings, scoped)
        else:
            shortlist = detail == Detail.ESTIMATES and self.device == "cpu"
            found = self._search_rows(queries, settings, scoped, is_scoped, shortlist)
        if is_scoped:
            found.traces[:, [_FILTER, LATENCY]] += filter_ms
        # In a CPU's batch, a query's latency is the sum of its stages. Otherwise it is the total.
        if self.device != "cpu":
            spent = (perf_counter() - started) * 1e3
            found.traces[:, _HOST] = np.maximum(spent - found.traces[:, LATENCY], 0)
            found.traces[:, LATENCY] += found.traces[:, _HOST]
        elif len(queries) == 1:
            found.traces[0, LATENCY] = (perf_counter() - started) * 1e3
        results = self._results(found, scoped, selection if detail == Detail.DOCUMENTS else None)
        if traced_id is not None:
            [query] = queries
            results.last_stage = self._last_stage(query, settings, scoped, is_scoped, traced_id)
        return results

    def rescore(
        self,
        finalists: Iterable[tuple[np.ndarray, Sequence[str]]],
        selection: FieldSelection = ALL_FIELDS,
        filter_: Filter | None = None,
    ) -> ShardResults:
        """For each query, the scores of those of its ids that are here and pass the filter."""
        document_map, scoped = self.document_map, self.document_set(Scope(filter_))
        queries, rows = [], []
        for query, ids in finalists:
            queries.append(query)
            numbers = document_map.find(list(dict.fromkeys(ids)), scoped.numbers)
            rows.append(document_map.rows_of(numbers))
        found = self._score_rows(queries, rows)
        if document_map.has_passages:
            found = best_passages(document_map, found)
        return self._results(found, scoped, selection)

    def get(
        self,
        ids: Sequence[str],
        selection: FieldSelection = ALL_FIELDS,
        filter_: Filter | None = None,
    ) -> ShardResults:
        """The stored fields of the ids that are here and pass the filter."""
        scoped = self.document_set(Scope(filter_))
        return self._unscored(self.document_map.find(ids, scoped.numbers), scoped, selection)

    def count(self, scope: Scope) -> int:
        return self.document_set(scope).documents

    def scan(self, scope: Scope, after: str, limit: int, selection: FieldSelection) -> ShardResults:
        """The first `limit` documents in scope whose ids come after `after`, in that order."""
        scoped = self.document_set(scope)
        return self._unscored(next_numbers(scoped, after, limit), scoped, selection)

    def warm(self) -> None:
        """Compiles the kernels, or loads them from their cache, so that no request has to."""
        codebook = self.document_map.codebook
        query = np.ones((1, codebook.dim), np.float32)
        if warm := getattr(self._backend, "warm", None):  # a GPU's graphs
            warm()
        self.search(query, SearchSettings(k=1))
        self.rescore([(query, [""])])
        bitsets.members(none := bitsets.of(np.zeros(0, np.int64), 0))
        bitsets.spread(none, 0, np.zeros(1, np.int64), none, 0)
        matching.warm()
        invert([RowRange(np.zeros(0, codebook.code_dtype), np.zeros(1, np.int64), 0)], 1)

    def _set_documents(self, document_map: DocumentMap, backend: Backend) -> None:
        self.document_map, self._backend, codebook = document_map, backend, document_map.codebook
        self._live = DocumentSet(document_map, document_map.live.numbers)
        self._filter_cache: dict[str, DocumentSet] = {}  # by a filter's JSON
        self.documents = self._live.documents
        groups = len(codebook.group_centres)
        rows, vectors = document_map.rows, document_map.vectors
        self._size = Size(rows, vectors, codebook.ncentroids, groups, self._share)
        everything = make_plan(SearchSettings(exhaustive=True), self._size)
        self._rescoring = everything._replace(k=max(1, document_map.rows))

    def _plan(
        self, settings: SearchSettings, scoped: DocumentSet, is_scoped: bool, shortlist: bool
    ) -> Plan:
        plan = make_plan(settings, self._size, shortlist)
        if is_scoped and scoped.allowed is not None:
            return plan_for_filter(plan, settings, self._size, scoped.rows)
        return plan

    def _search_rows(
        self,
        queries: Sequence[np.ndarray],
        settings: SearchSettings,
        scoped: DocumentSet,
        is_scoped: bool,
        shortlist: bool = False,
    ) -> TopDocs:
        plan = self._plan(settings, scoped, is_scoped, shortlist)
        found = self._backend.search(queries, plan, scoped.allowed)
        wanted = min(plan.k, scoped.rows)
        while short := found.with_fewer(wanted):
            settings = widened(settings, self._size)
            plan, own = make_plan(settings, self._size), [queries[at] for at in short]
            found = found.replaced(short, self._backend.search(own, plan, scoped.allowed))
        return found

    def _score_rows(self, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> TopDocs:
        return self._backend.rescore(queries, rows, self._rescoring)

    def _last_stage(
        self,
        query: np.ndarray,
        settings: SearchSettings,
        scoped: DocumentSet,
        is_scoped: bool,
        id_: str,
    ) -> str:
        """That of the document's best passage, or nothing if the document is not here."""
        document_map = self.document_map
        if not len(rows := document_map.rows_of(document_map.find([id_], scoped.numbers))):
            return ""
        best = int(self._score_rows([query], [rows]).rows[0])
        plan = self._plan(row_settings(settings, scoped), scoped, is_scoped, self.device == "cpu")
        return last_stage(self._backend, document_map, query, plan, scoped.allowed, best)

    def _unscored(
        self, numbers: np.ndarray, scoped: DocumentSet, selection: FieldSelection
    ) -> ShardResults:
        rows, _ = self.document_map.row_ranges(numbers)
        return self._results(TopDocs.unscored(rows), scoped, selection)

    def _results(
        self, found: TopDocs, scoped: DocumentSet, selection: FieldSelection | None
    ) -> ShardResults:
        offsets, rows, scores, margins, traces = found
        traces[:, _BYTES] = traces[:, _VECTORS] * self._bytes_per_vector
        located = self.document_map.locations.locate(rows)
        return ShardResults(
            offsets,
            self.document_map.locations.ids(located),
            scores,
            margins,
            traces,
            selection and read_fields(self.document_map, located, selection, len(traces)),
            scoped.field_types,
            scoped.known_fields,
        )
