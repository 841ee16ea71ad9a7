"""Runs the cascade on the calling thread, one query after another."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from operator import ge
from time import perf_counter

import numpy as np

from latefleet.api.results import RetrievalTrace
from latefleet.simd.dots import ROW_SCALE
from latefleet.simd.vectors import LANES
from shard_worker import cancellation
from shard_worker.cascade import TopDocs, cascade
from shard_worker.cpu.gather import gather
from shard_worker.cpu.probe import load_query, probe
from shard_worker.cpu.prune import prune
from shard_worker.cpu.rescore import rescore
from shard_worker.cpu.scratch import Capacity, Scratch
from shard_worker.cpu.select import read_keys, select, select_all
from shard_worker.cpu.tables import (
    LENGTH,
    InvertedLists,
    make_cells,
    make_documents,
    make_lists,
    make_table,
)
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan, after_probe

_ALL = np.zeros(0, bool)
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
    ) -> list[TopDocs]:
        results = []
        for query in queries:
            work = self.borrow(-(-len(query) // LANES))
            search = CpuSearch(self, work, query, plan, _ALL if allowed is None else allowed)
            cascade(search, plan)
            results += search.top_docs()
            self._give_back(work)
            cancellation.check()
        return results

    def rescore(self, query: np.ndarray, ordinals: list[int], plan: Plan) -> TopDocs:
        work = self.borrow(-(-len(query) // LANES))
        search = CpuSearch(self, work, query, plan, _ALL)
        search.select_only(np.array(ordinals, np.int32))
        search.rescore()
        search.end_stage("rescore")
        [found] = search.top_docs()
        self._give_back(work)
        cancellation.check()
        return found

    def borrow(self, blocks: int) -> Scratch:
        """Takes working memory from the pool, or allocates it if the pooled one is too small."""
        with suppress(IndexError):
            if blocks <= _POOLED_BLOCKS:
                work = self._idle.pop()
                if len(work.query.blocks) >= blocks and all(map(ge, work.capacity, self._capacity)):
                    return work
        return Scratch(self.cells, self._capacity.with_slack(), blocks)

    def _give_back(self, work: Scratch) -> None:
        if len(work.query.blocks) <= _POOLED_BLOCKS:
            self._idle.append(work)


class CpuSearch:
    def __init__(
        self, shard: CpuBackend, work: Scratch, query: np.ndarray, plan: Plan, allowed: np.ndarray
    ) -> None:
        self._clock = perf_counter()
        self._shard, self._work, self._plan, self._allowed = shard, work, plan, allowed
        self._count, self._cancelled = len(query), cancellation.flag()
        self.trace = RetrievalTrace(self._count)
        self.scale = load_query(query, shard.cells, work.query)

    def probe(self) -> None:
        work, plan = self._work, self._plan
        self.trace.cells_probed = probe(
            self._shard.cells,
            work.query,
            work.probe,
            work.ranking,
            self._count,
            plan.ngroups,
            plan.ncells,
            self._cancelled,
        )
        self._plan = after_probe(plan, self.trace.cells_probed, self._count)

    def gather(self) -> None:
        work, trace = self._work, self.trace
        trace.token_hits, trace.candidate_docs = gather(
            self._shard.lists, work.probe, work.hits, self._count, self._allowed, self._cancelled
        )

    def prune(self) -> None:
        shard, work = self._shard, self._work
        self.trace.pruned_docs_kept, self._deviation = prune(
            shard.documents,
            shard.lists.ordinals,
            work.query,
            work.probe,
            work.hits.rough,
            work.scoring,
            work.pruning,
            work.keys,
            self._count,
            self.scale,
            self._plan,
            self._cancelled,
        )

    def select(self) -> None:
        trace = self.trace
        trace.rescored_docs, trace.vectors_rescored, trace.budget_reached = select(
            self._shard.documents,
            self._work.keys,
            trace.pruned_docs_kept,
            self._deviation,
            self._plan,
        )

    def select_all(self) -> None:
        self.select_only(self._shard.lists.ordinals)

    def select_only(self, ordinals: np.ndarray) -> None:
        self.trace.rescored_docs, self.trace.vectors_rescored = select_all(
            self._shard.documents, ordinals, self._work.keys, self._allowed
        )

    def rescore(self) -> None:
        work = self._work
        self._ordinals, self._scores = rescore(
            self._shard.documents,
            work.query,
            work.scoring,
            work.keys,
            work.pruning.heap,
            self.trace.rescored_docs,
            self._count,
            self.scale,
            self._plan.k,
            self._cancelled,
        )

    def end_stage(self, stage: str) -> None:
        now = perf_counter()
        self.trace.stages[stage] = (now - self._clock) * 1e3
        self._clock = now

    def top_docs(self) -> list[TopDocs]:
        trace = self.trace
        if not self._plan.shortlist:
            return [TopDocs(self._ordinals.tolist(), self._scores.tolist(), trace)]
        unit = 1 / (self.scale * ROW_SCALE)
        ordinals, estimates = read_keys(self._work.keys, trace.rescored_docs, unit)
        trace.rescored_docs = trace.vectors_rescored = 0
        margin = self._plan.margin * self._deviation * unit
        return [TopDocs(ordinals.tolist(), estimates.tolist(), trace, margin)]
