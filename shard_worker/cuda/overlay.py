"""Searches a shard's segments on the GPU and its recent writes on the CPU, and merges the two."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latefleet.api.results import add_traces
from shard_worker.cascade import Backend, TopDocs
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan

if TYPE_CHECKING:
    from shard_worker.cuda.backend import CudaBackend


class Overlay:
    def __init__(self, gpu: "CudaBackend", base: DocumentMap) -> None:
        self._gpu, self._base, self._whole = gpu, base, base
        self._added: tuple[DocumentMap, Backend] | None = None
        self._last_mask: tuple[np.ndarray, np.ndarray] | None = None

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "Overlay":
        from shard_worker.cpu.backend import CpuBackend

        overlay = Overlay(self._gpu, self._base)
        overlay._whole, overlay._added = whole, (added, CpuBackend(added))
        return overlay

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> list[TopDocs]:
        loaded = len(self._base.ids)
        fitted = plan._replace(
            k=max(1, min(plan.k, loaded)),
            min_pruned=min(plan.min_pruned, loaded),
            max_pruned=min(plan.max_pruned, loaded),
        )
        on_gpu = self._gpu.search(queries, fitted, self._by_ordinal(allowed))
        if self._added is None:
            return on_gpu
        on_cpu = self._added[1].search(queries, plan, None if allowed is None else allowed[loaded:])
        return [self._merged(*pair, plan.k) for pair in zip(on_gpu, on_cpu, strict=True)]

    def rescore(self, query: np.ndarray, ordinals: list[int], plan: Plan) -> TopDocs:
        allowed = np.zeros(len(self._whole.ids), bool)
        allowed[self._whole.rows[ordinals]] = True
        return self.search((query,), plan, allowed)[0]

    def _by_ordinal(self, allowed: np.ndarray | None) -> np.ndarray | None:
        """Reorders a mask by ordinal. It is cached, since a batch must share one mask object."""
        if allowed is None:
            return None
        if (last := self._last_mask) is None or last[0] is not allowed:
            last = self._last_mask = allowed, allowed[self._base.rows]
        return last[1]

    def _merged(self, on_gpu: TopDocs, on_cpu: TopDocs, k: int) -> TopDocs:
        assert self._added is not None
        added = len(self._base.ids) + self._added[0].rows[on_cpu.ordinals]
        ordinals = self._whole.ordinals[np.concatenate([self._base.rows[on_gpu.ordinals], added])]
        scores = np.array(on_gpu.scores + on_cpu.scores)
        ids = self._whole.ids
        best = sorted(range(len(scores)), key=lambda at: (-scores[at], ids[ordinals[at]]))[:k]
        trace = add_traces(on_gpu.trace, on_cpu.trace)
        return TopDocs(ordinals[best].tolist(), scores[best].tolist(), trace)
