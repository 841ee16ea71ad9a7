"""One shard: some document ranges of an index, and a back end that searches them."""

import logging
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from latefleet.errors import InvalidArgument
from latefleet.index.devices import choose_device
from latefleet.index.layout import DocumentRange
from latefleet.index.reader import Index
from latefleet.results import Detail, Document, ShardResult
from latefleet.settings import MAX_K, SearchSettings
from shard_worker.cascade import Backend, Found
from shard_worker.holding import Holding
from shard_worker.plan import Size, make_plan, widened

if TYPE_CHECKING:
    from shard_worker.cuda.device import Device


class Shard:
    """Safe to search from many threads. On a GPU it plans for `gpu_share` of the memory."""

    def __init__(
        self,
        index: Index,
        ranges: Sequence[DocumentRange],
        device: str = "cpu",
        gpu_share: float = 1.0,
    ) -> None:
        self.holding = Holding.open(index, ranges)
        self.documents = len(self.holding.ids)
        self.vectors = self.holding.vectors
        codebook = index.codebook
        groups = len(codebook.group_centres)
        self._size = Size(self.documents, self.vectors, codebook.ncentroids, groups)
        self._bytes_per_vector = self.holding.bytes_per_vector
        self._backend, self.device = _open_backend(self.holding, index, device, gpu_share)

    def search(
        self, query: np.ndarray, settings: SearchSettings, allowed: np.ndarray | None = None
    ) -> ShardResult:
        """`query` is finite, C-contiguous float32 [tokens, dim]; `allowed` is bool, by number."""
        return self.search_batch((query,), settings, allowed)[0]

    def search_batch(
        self,
        queries: Sequence[np.ndarray],
        settings: SearchSettings,
        allowed: np.ndarray | None = None,
        detail: Detail = Detail.SCORES,
    ) -> list[ShardResult]:
        """A GPU gives no estimates: it rescores at little cost."""
        started = perf_counter()
        shortlist = detail == Detail.ESTIMATES and self.device == "cpu"
        plan = make_plan(settings, self._size, shortlist)
        wanted = min(plan.k, self.documents if allowed is None else int(np.count_nonzero(allowed)))
        answers = self._backend.search(queries, plan, allowed)
        for at, query in enumerate(queries):
            if len(answers[at].numbers) < wanted:
                answers[at] = self._widen(query, settings, allowed, wanted, answers[at])
        results = list(map(self._result, answers))
        # A query in a batch is charged the stages in its trace; a lone one everything.
        if len(results) == 1:
            results[0].trace.latency_ms = (perf_counter() - started) * 1e3
        if detail == Detail.DOCUMENTS:
            for result, found in zip(results, answers, strict=True):
                result.documents = self.holding.documents(found.numbers)
        return results

    def rescore(self, query: np.ndarray, ids: Sequence[str]) -> ShardResult:
        """The scores and documents of those of the ids that this shard holds."""
        numbers = sorted({n for n in map(self.holding.number_of, ids) if n is not None})
        settings = SearchSettings(max(1, min(len(numbers), MAX_K)), exhaustive=True)
        found = self._backend.rescore(query, numbers, make_plan(settings, self._size))
        result = self._result(found)
        result.documents = self.holding.documents(found.numbers)
        return result

    def get(self, ids: Sequence[str]) -> list[Document | None]:
        numbers = list(map(self.holding.number_of, ids))
        held = iter(self.holding.documents([n for n in numbers if n is not None]))
        return [None if number is None else next(held) for number in numbers]

    def warm(self) -> None:
        """Compiles the kernels, or loads them from their cache."""
        query = np.ones((1, self.holding.codebook.dim), np.float32)
        self.search(query, SearchSettings(k=1))
        self.search_batch([query], SearchSettings(k=1), detail=Detail.ESTIMATES)
        self.rescore(query, [])

    def _result(self, found: Found) -> ShardResult:
        ids, trace = self.holding.ids, found.trace
        trace.bytes_read = trace.vectors_rescored * self._bytes_per_vector
        trace.latency_ms = sum(trace.stages.values())
        return ShardResult([ids[n] for n in found.numbers], found.scores, trace, found.margin)

    def _widen(
        self,
        query: np.ndarray,
        settings: SearchSettings,
        allowed: np.ndarray | None,
        wanted: int,
        found: Found,
    ) -> Found:
        """Searches until enough are found. The trace counts the last try and times them all."""
        while len(found.numbers) < wanted:
            settings = widened(settings, self._size)
            spent = found.trace.stages
            [found] = self._backend.search((query,), make_plan(settings, self._size), allowed)
            for stage, ms in found.trace.stages.items():
                spent[stage] = spent.get(stage, 0.0) + ms
            found.trace.stages = spent
        return found


def _open_backend(
    holding: Holding, index: Index, device: str, gpu_share: float
) -> tuple[Backend, str]:
    """The back end, and what `status` shows as its device."""
    if (gpu := _open_gpu(device, gpu_share)) is None:
        from shard_worker.cpu.backend import CpuBackend

        return CpuBackend(holding), "cpu"
    from shard_worker.cuda.loading import load
    from shard_worker.cuda.memory import Extent

    backend, tier = load(holding, Extent(index.documents, index.vectors), gpu)
    return backend, f"cuda ({tier.value})"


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
