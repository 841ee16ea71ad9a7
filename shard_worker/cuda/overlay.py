"""Searches a shard's segments on the GPU and its recent writes on the CPU, and merges the two."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latefleet.api.traces import COLUMN
from shard_worker.cascade import Backend, TopDocs
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan

if TYPE_CHECKING:
    from shard_worker.cuda.backend import CudaBackend

_NOT_SUMMED = [COLUMN["query_tokens"], COLUMN["budget_reached"]]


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
    ) -> TopDocs:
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
        pairs = zip(on_gpu.split(), on_cpu.split(), strict=True)
        return TopDocs.joined([self._merged(*pair, plan.k) for pair in pairs])

    def rescore(
        self, queries: Sequence[np.ndarray], ordinals: Sequence[list[int]], plan: Plan
    ) -> TopDocs:
        answers = []
        for query, own in zip(queries, ordinals, strict=True):
            allowed = np.zeros(len(self._whole.ids), bool)
            allowed[self._whole.rows[own]] = True
            fitted = plan._replace(k=max(1, min(len(own), plan.k)))
            answers.append(self.search((query,), fitted, allowed))
        return TopDocs.joined(answers)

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
        scores = np.concatenate([on_gpu.scores, on_cpu.scores])
        ids = self._whole.ids
        best = sorted(range(len(scores)), key=lambda at: (-scores[at], ids[ordinals[at]]))[:k]
        trace = on_gpu.traces[0] + on_cpu.traces[0]
        trace[_NOT_SUMMED] = np.maximum(on_gpu.traces, on_cpu.traces)[0, _NOT_SUMMED]
        return TopDocs.of(ordinals[best], scores[best], trace)
