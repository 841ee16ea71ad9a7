"""Runs the cascade on the CPU: a small batch on the calling thread, a large one on all cores."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, partial
from math import ceil
from operator import ge
from resource import RUSAGE_THREAD, getrusage
from threading import Lock
from typing import Generic, TypeVar

import numpy as np

from latefleet.index.derived import bitsets
from latefleet.simd.vectors import LANES
from shard_worker import cancellation
from shard_worker.cascade import TopDocs
from shard_worker.cpu.outliers import NONE, Outliers, find_outliers
from shard_worker.cpu.paging import expect_random_reads
from shard_worker.cpu.scratch import Capacity, Scratch, make_scratch
from shard_worker.cpu.search import search_batch
from shard_worker.cpu.tables import make_cells, make_documents, make_lists, make_slices
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan, deeper
from shard_worker.threads import in_parts

Value = TypeVar("Value")
_ALL, _NONE_GIVEN = np.zeros(0, np.uint64), np.zeros(0, np.int64)
_NO_OUTLIERS = NONE, NONE
_WORTH_A_THREAD = 250  # documents to rescore, which take about a millisecond
_POOLED_BLOCKS = 4  # a longer query gets working memory of its own, which is not kept
_COLD_CALLS = 4  # after one that read from disk, so many ask for their pages in advance


class _Once(Generic[Value]):
    """Makes a value when it is first wanted. Other threads then wait for that one."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make, self._lock = cache(make), Lock()

    def __call__(self) -> Value:
        with self._lock:
            return self._make()


class CpuBackend:
    def __init__(self, document_map: DocumentMap) -> None:
        self.cells = make_cells(document_map.codebook)
        self.lists, kept = make_lists(document_map)
        self.documents = make_documents(document_map)
        self._loaded, self._capacity = len(document_map.slices), _capacity(document_map)
        self._keep_alive: object = (document_map, kept)  # the tables hold raw pointers to these
        self._loaded_outliers = _Once(partial(find_outliers, document_map))
        self._outliers = _Once(
            partial(_with_recent, self._loaded_outliers, document_map, self._loaded)
        )
        # The next two are shared with the back ends that extend this one.
        self._idle: list[Scratch] = []
        self._cold_calls = [0]
        for segment, _, _ in document_map.slices:
            if segment.name:  # recent writes have no name, and no files
                self._cold_calls[0] = _COLD_CALLS
                for array in segment.arrays.values():
                    expect_random_reads(array)

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "CpuBackend":
        backend, (lists, kept) = copy(self), make_lists(whole, self._loaded)
        backend.lists = np.concatenate([self.lists, lists])
        slices = np.concatenate([self.documents.slices, make_slices(whole, self._loaded)])
        backend.documents = self.documents._replace(slices=slices, rows=whole.rows)
        backend._capacity, backend._keep_alive = _capacity(whole), (self._keep_alive, added, kept)
        backend._outliers = _Once(partial(_with_recent, self._loaded_outliers, whole, self._loaded))
        return backend

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        # The whole cascade costs about as much as rescoring twice what the prune must examine.
        cost = self.documents.rows if plan.exhaustive else 2 * (plan.min_pruned + plan.outliers)
        found = self._run(queries, plan, _ALL if allowed is None else allowed, None, cost)
        if plan.may_deepen and (hard := found.with_fewer(1)):
            rows = self.documents.rows if allowed is None else bitsets.count(allowed)
            again = self.search([queries[at] for at in hard], deeper(plan, rows), allowed)
            return found.replaced(hard, again)
        return found

    def rescore(
        self, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray], plan: Plan
    ) -> TopDocs:
        return self._run(queries, plan, _ALL, rows, sum(map(len, rows)) // len(queries))

    def _run(
        self,
        queries: Sequence[np.ndarray],
        plan: Plan,
        allowed: np.ndarray,
        rows: Sequence[np.ndarray] | None,
        cost: int,
    ) -> TopDocs:
        """`cost` is one query's work, counted in documents rescored."""
        cancelled = cancellation.flag()
        outliers = self._outliers() if plan.outliers else _NO_OUTLIERS

        def run(part: slice) -> TopDocs:
            # By address, so that one compiled kernel reads any array, wherever it lies.
            own = [np.ascontiguousarray(query, np.float32) for query in queries[part]]
            table, given = [[query.ctypes.data, len(query)] for query in own], _NONE_GIVEN
            if rows is not None:
                table = [[*at, len(each)] for at, each in zip(table, rows[part], strict=True)]
                given = np.concatenate(rows[part], dtype=np.int64)
            work = self.borrow(-(-max(map(len, own)) // LANES))
            cold, read = self._cold_calls, getrusage(RUSAGE_THREAD).ru_inblock
            documents = self.documents._replace(is_cold=True) if cold[0] > 0 else self.documents
            state = self.cells, self.lists, outliers, documents, work, plan
            found = search_batch(*state, np.array(table), given, allowed, cancelled)
            cold[0] = _COLD_CALLS if getrusage(RUSAGE_THREAD).ru_inblock > read else cold[0] - 1
            self._give_back(work)
            return TopDocs(*found)

        parts = in_parts(run, len(queries), ceil(_WORTH_A_THREAD / (1 + cost)))
        cancellation.check()
        return TopDocs.joined(parts)

    def borrow(self, blocks: int) -> Scratch:
        """Takes working memory from the pool, or allocates it if the pooled one is too small."""
        with suppress(IndexError):
            if blocks <= _POOLED_BLOCKS:
                work = self._idle.pop()
                if len(work.query.blocks) >= blocks and all(map(ge, work.capacity, self._capacity)):
                    return work
        return make_scratch(self.cells, self._capacity.with_slack(), blocks)

    def _give_back(self, work: Scratch) -> None:
        if len(work.query.blocks) <= _POOLED_BLOCKS:
            self._idle.append(work)


def _capacity(document_map: DocumentMap) -> Capacity:
    longest = max((each.segment.longest_row for each in document_map.slices), default=0)
    return Capacity(document_map.rows, longest)


def _with_recent(
    loaded: Callable[[], Outliers], whole: DocumentMap, first: int
) -> tuple[Outliers, Outliers]:
    return loaded(), find_outliers(whole, first, loaded().least)
