"""Runs the cascade on the CPU: a small batch on the calling thread, a large one on all cores."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from itertools import chain
from math import ceil
from operator import ge

import numpy as np

from latefleet.simd.vectors import LANES
from shard_worker import cancellation
from shard_worker.cascade import TopDocs
from shard_worker.cpu.scratch import Capacity, Scratch, make_scratch
from shard_worker.cpu.search import search_batch
from shard_worker.cpu.tables import (
    LENGTH,
    InvertedLists,
    make_cells,
    make_documents,
    make_lists,
    make_table,
)
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan
from shard_worker.threads import in_parts

_ALL, _NONE_GIVEN = np.zeros(0, bool), np.zeros(0, np.int32)
_WORTH_A_THREAD = 250  # documents to rescore, which take about a millisecond
_POOLED_BLOCKS = 4  # a longer query gets working memory of its own, which is not kept


class CpuBackend:
    def __init__(self, document_map: DocumentMap) -> None:
        self.cells = make_cells(document_map.codebook)
        self.lists, bounds = make_lists(document_map)
        self.documents = make_documents(document_map)
        self._capacity = Capacity.of(
            self.lists, int(self.documents.table[:, LENGTH].max(initial=0))
        )
        self._keep_alive: object = (document_map, bounds)  # the tables hold raw pointers to these
        self._idle: list[Scratch] = []  # shared with the back ends that extend it

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "CpuBackend":
        backend, table = copy(self), make_table(added)
        more, bounds = make_lists(added)
        slices, sizes = np.concatenate([self.lists.slices, more.slices]), self.lists.cell_sizes
        backend.lists = InvertedLists(slices, sizes + more.cell_sizes, whole.ordinals)
        backend.documents = self.documents._replace(added=table, ranks=whole.ranks)
        longest = int(table[:, LENGTH].max(initial=self._capacity.longest))
        backend._capacity = Capacity.of(backend.lists, longest)
        backend._keep_alive = (self._keep_alive, added, bounds)
        return backend

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        # The whole cascade costs about as much as rescoring twice what the prune must examine.
        cost = len(self.lists.ordinals) if plan.exhaustive else 2 * plan.min_pruned
        return self._run(queries, plan, _ALL if allowed is None else allowed, None, cost)

    def rescore(
        self, queries: Sequence[np.ndarray], ordinals: Sequence[list[int]], plan: Plan
    ) -> TopDocs:
        return self._run(queries, plan, _ALL, ordinals, sum(map(len, ordinals)) // len(queries))

    def _run(
        self,
        queries: Sequence[np.ndarray],
        plan: Plan,
        allowed: np.ndarray,
        ordinals: Sequence[list[int]] | None,
        cost: int,
    ) -> TopDocs:
        """`cost` is one query's work, counted in documents rescored."""
        cancelled = cancellation.flag()

        def run(part: slice) -> TopDocs:
            # By address, so that one compiled kernel reads any array, wherever it lies.
            own = [np.ascontiguousarray(query, np.float32) for query in queries[part]]
            rows, given = [[query.ctypes.data, len(query)] for query in own], _NONE_GIVEN
            if ordinals is not None:
                rows = [[*row, len(each)] for row, each in zip(rows, ordinals[part], strict=True)]
                given = np.fromiter(chain.from_iterable(ordinals[part]), np.int32)
            work = self.borrow(-(-max(map(len, own)) // LANES))
            tables = self.cells, self.lists, self.documents
            found = search_batch(*tables, work, plan, np.array(rows), given, allowed, cancelled)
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
