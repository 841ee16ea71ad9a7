"""One shard: some document ranges of an index, the writes since, and a back end for them."""

import logging
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import compress, pairwise
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter
from latefleet.api.settings import MAX_K, SearchSettings
from latefleet.api.shard_results import Detail, ShardResults
from latefleet.api.specs import ALL_FIELDS, EVERYTHING, FieldSelection, Scope
from latefleet.api.traces import COLUMN, LATENCY
from latefleet.devices import choose_device
from latefleet.index.partition import DocumentRange
from latefleet.index.postings import invert
from latefleet.index.reader import Index
from latefleet.index.rows import Rows, latest
from shard_worker.cascade import Backend, TopDocs
from shard_worker.diagnosis import last_stage
from shard_worker.documents import recent_writes
from shard_worker.documents.document_map import DocumentMap
from shard_worker.documents.document_set import DocumentSet, filtered, listed
from shard_worker.documents.field_reader import read_fields
from shard_worker.plan import Plan, Size, make_plan, plan_for_filter, widened

if TYPE_CHECKING:
    from shard_worker.cuda.device import Device

_MAX_CACHED_FILTERS = 32
_FILTER, _VECTORS, _BYTES = COLUMN["filter"], COLUMN["vectors_rescored"], COLUMN["bytes_read"]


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
        self._base = DocumentMap.open(index, ranges)
        self._base_backend, self.device = _open_backend(self._base, index, device, gpu_share)
        self._bytes_per_vector = self._base.bytes_per_vector
        self._set_documents(self._base, self._base_backend)

    def with_writes(self, changes: Sequence[Rows], shard_number: int, shards: int) -> "Shard":
        """A later view, with these writes applied. It shares all unchanged data with this one."""
        if not changes:
            return self
        base, shard = self._base, copy(self)
        rows = changes[0] if len(changes) == 1 else latest(changes, base.codebook)
        document_map, backend = self.document_map.without(rows.ids), self._backend
        if (own := recent_writes.owned(rows, shard_number, shards)).count:
            loaded, added = np.split(document_map.live, [len(base.ids)])
            slices, added = recent_writes.extend(
                document_map.slices[len(base.slices) :], added, own, base.codebook
            )
            written = DocumentMap.of(base.codebook, slices)
            document_map = base.joined(written, np.concatenate([loaded, added]))
            backend = self._base_backend.extended(document_map, written)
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
        return scoped if scope.ids is None else listed(self.document_map, scoped, scope.ids)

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
        allowed, matching = scoped.allowed, scoped.documents
        filter_ms = (perf_counter() - started) * 1e3
        shortlist = detail == Detail.ESTIMATES and self.device == "cpu"
        plan = make_plan(settings, self._size, shortlist)
        if allowed is not None and scope is not EVERYTHING:
            plan = plan_for_filter(plan, settings, self._size, matching)
        wanted = min(plan.k, matching)
        found = self._backend.search(queries, plan, allowed)
        if any(stop - start < wanted for start, stop in pairwise(found.offsets.tolist())):
            answers = found.split()
            for at, query in enumerate(queries):
                if len(answers[at].ordinals) < wanted:
                    answers[at], plan = self._widen(query, settings, allowed, wanted, answers[at])
            found = TopDocs.joined(answers)
        if scope is not EVERYTHING:
            found.traces[:, [_FILTER, LATENCY]] += filter_ms
        # In a batch, a query's latency is the sum of its stages. A single query's is the total.
        if len(queries) == 1:
            found.traces[0, LATENCY] = (perf_counter() - started) * 1e3
        results = self._results(found, scoped, selection if detail == Detail.DOCUMENTS else None)
        if (
            traced_id is not None
            and (ordinal := self.document_map.ordinal_of(traced_id)) is not None
        ):
            plan = plan._replace(shortlist=self.device == "cpu")
            stage = last_stage(self._backend, self.document_map, queries[0], plan, allowed, ordinal)
            results.last_stage = stage
        return results

    def rescore(
        self,
        finalists: Iterable[tuple[np.ndarray, Sequence[str]]],
        selection: FieldSelection = ALL_FIELDS,
        filter_: Filter | None = None,
    ) -> ShardResults:
        """For each query, the scores of those of its ids that are here and pass the filter."""
        document_map, scoped = self.document_map, self.document_set(Scope(filter_))
        queries, chosen = [], []
        for query, ids in finalists:
            ordinals = sorted(set(document_map.ordinals_of(ids)))
            if scoped.allowed is not None:
                ordinals = list(compress(ordinals, scoped.allowed[document_map.rows[ordinals]]))
            queries.append(query)
            chosen.append(ordinals)
        found = self._backend.rescore(queries, chosen, self._rescoring)
        return self._results(found, scoped, selection)

    def get(self, ids: Sequence[str], selection: FieldSelection = ALL_FIELDS) -> ShardResults:
        """The stored fields of the ids that this shard holds."""
        found = TopDocs.unscored(self.document_map.ordinals_of(ids))
        return self._results(found, self._live, selection)

    def warm(self) -> None:
        """Compiles the kernels, or loads them from their cache."""
        codebook = self.document_map.codebook
        query = np.ones((1, codebook.dim), np.float32)
        self.search(query, SearchSettings(k=1))
        self.rescore([(query, [])])
        invert(np.zeros(0, codebook.code_dtype), np.zeros(1), 1)  # for the first write

    def _set_documents(self, document_map: DocumentMap, backend: Backend) -> None:
        self.document_map, self._backend, codebook = document_map, backend, document_map.codebook
        self._live = DocumentSet.of(document_map.live)
        self._filter_cache: dict[str, DocumentSet] = {}  # by a filter's JSON
        self.documents = self._live.documents
        groups = len(codebook.group_centres)
        self._size = Size(len(document_map.ids), document_map.vectors, codebook.ncentroids, groups)
        self._rescoring = make_plan(SearchSettings(MAX_K, exhaustive=True), self._size)

    def _results(
        self, found: TopDocs, scoped: DocumentSet, selection: FieldSelection | None
    ) -> ShardResults:
        ids, (offsets, ordinals, scores, margins, traces) = self.document_map.ids, found
        traces[:, _BYTES] = traces[:, _VECTORS] * self._bytes_per_vector
        return ShardResults(
            offsets,
            [ids[n] for n in ordinals.tolist()],
            scores,
            margins,
            traces,
            selection and read_fields(self.document_map, ordinals, selection, len(traces)),
            scoped.field_types,
            scoped.known_fields,
        )

    def _widen(
        self,
        query: np.ndarray,
        settings: SearchSettings,
        allowed: np.ndarray | None,
        wanted: int,
        found: TopDocs,
    ) -> tuple[TopDocs, Plan]:
        """Retries with wider settings. The trace has the last try's counts and the total time."""
        while len(found.ordinals) < wanted:
            settings = widened(settings, self._size)
            spent, plan = found.traces[0, LATENCY:], make_plan(settings, self._size)
            found = self._backend.search((query,), plan, allowed)
            found.traces[0, LATENCY:] += spent
        return found, plan


def _open_backend(
    document_map: DocumentMap, index: Index, device: str, gpu_share: float
) -> tuple[Backend, str]:
    """The back end, and what `status` shows as its device."""
    if (gpu := _open_gpu(device, gpu_share)) is None:
        from shard_worker.cpu.backend import CpuBackend

        return CpuBackend(document_map), "cpu"
    from shard_worker.cuda.loading import load
    from shard_worker.cuda.memory import Extent
    from shard_worker.cuda.overlay import Overlay

    backend, tier = load(document_map, Extent(index.documents, index.vectors), gpu)
    return Overlay(backend, document_map), f"cuda ({tier.value})"


def _open_gpu(device: str, share: float) -> "Device | None":
    if choose_device(device) == "cpu":
        return None
    from shard_worker.cuda.device import Gpu

    try:
        return Gpu(share)
    except InvalidArgument as error:
        if device != "auto":
            raise
        logging.getLogger(__name__).warning("using the CPU, since %s", error)
        return None
