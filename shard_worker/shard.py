"""One shard: some document ranges of an index, and a back end that searches them."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from latefleet.errors import InvalidArgument
from latefleet.index.layout import DocumentRange
from latefleet.index.reader import Index
from latefleet.results import Document, ShardResult
from latefleet.settings import SearchSettings
from shard_worker.cascade import Backend, Found
from shard_worker.holding import Holding
from shard_worker.plan import Plan, Size, make_plan, widened


class Shard:
    """Safe to search from many threads."""

    def __init__(self, index: Index, ranges: Sequence[DocumentRange], device: str = "cpu") -> None:
        self.holding = Holding.open(index, ranges)
        self.device = device
        self.documents = len(self.holding.ids)
        self.vectors = self.holding.vectors
        codebook = index.codebook
        groups = len(codebook.group_centres)
        self._size = Size(self.documents, self.vectors, codebook.ncentroids, groups)
        self._bytes_per_vector = self.holding.bytes_per_vector
        self._backend = _open_backend(self.holding, device)

    def search(self, query: np.ndarray, settings: SearchSettings) -> ShardResult:
        """`query` is finite, C-contiguous float32 [tokens, dim]."""
        return self.search_batch((query,), settings)[0]

    def search_batch(
        self, queries: Sequence[np.ndarray], settings: SearchSettings
    ) -> list[ShardResult]:
        started = perf_counter()
        plan = make_plan(settings, self._size)
        ids, results = self.holding.ids, []
        for query, found in zip(queries, self._backend.search(queries, plan), strict=True):
            if len(found.numbers) < min(plan.k, self.documents):
                found = self._widen(query, settings, plan, found)
            trace = found.trace
            trace.bytes_read = trace.vectors_rescored * self._bytes_per_vector
            results.append(ShardResult([ids[n] for n in found.numbers], found.scores, trace))
        # A query in a batch is charged its own stages; a lone one everything.
        for result in results:
            result.trace.latency_ms = sum(result.trace.stages.values())
        if len(results) == 1:
            results[0].trace.latency_ms = (perf_counter() - started) * 1e3
        return results

    def get(self, ids: Sequence[str]) -> list[Document | None]:
        return [self.holding.get(id_) for id_ in ids]

    def warm(self) -> None:
        """Compiles the kernels, or loads them from their cache."""
        self.search(np.ones((1, self.holding.codebook.dim), np.float32), SearchSettings(k=1))

    def _widen(
        self, query: np.ndarray, settings: SearchSettings, plan: Plan, found: Found
    ) -> Found:
        """Searches again until k are found. The trace counts the last try and times them all."""
        while len(found.numbers) < plan.k:
            settings = widened(settings, plan, self._size)
            plan = make_plan(settings, self._size)
            spent = found.trace.stages
            [found] = self._backend.search((query,), plan)
            for stage, ms in found.trace.stages.items():
                spent[stage] = spent.get(stage, 0.0) + ms
            found.trace.stages = spent
        return found


def _open_backend(holding: Holding, device: str) -> Backend:
    if device == "cpu":
        from shard_worker.cpu.backend import CpuBackend

        return CpuBackend(holding)
    raise InvalidArgument(f"the device must be cpu, not {device!r}")
