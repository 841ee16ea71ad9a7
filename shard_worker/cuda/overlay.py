"""Searches a shard's segments on the GPU and its recent writes on the CPU, and merges the two."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latefleet.index.derived import bitsets
from shard_worker.cascade import Backend, TopDocs
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan

if TYPE_CHECKING:
    from shard_worker.cuda.backend import CudaBackend


class Overlay:
    def __init__(self, gpu: "CudaBackend", rows: np.ndarray) -> None:
        """`rows` has the shard's row for each of the GPU's ordinals."""
        self.gpu, self._rows, self._size = gpu, rows, len(rows)
        self._added: tuple[DocumentMap, Backend] | None = None
        self._last_mask: tuple[np.ndarray, np.ndarray] | None = None

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "Overlay":
        from shard_worker.cpu.backend import CpuBackend

        overlay = Overlay(self.gpu, self._rows)
        overlay._size, overlay._added = whole.rows, (whole, CpuBackend(added))
        return overlay

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        loaded = len(self._rows)
        fitted = plan._replace(
            k=max(1, min(plan.k, loaded)),
            min_pruned=min(plan.min_pruned, loaded),
            max_pruned=min(plan.max_pruned, loaded),
        )
        on_gpu = self.gpu.search(queries, fitted, self._by_ordinal(allowed))
        on_gpu = on_gpu._replace(rows=self._rows[on_gpu.rows].astype(np.int64))
        if self._added is None:
            return on_gpu
        whole, cpu = self._added
        if allowed is not None:
            allowed = bitsets.of_mask(bitsets.as_mask(allowed, loaded, self._size))
        on_cpu = cpu.search(queries, plan, allowed)
        pairs = zip(on_gpu.split(), on_cpu._replace(rows=on_cpu.rows + loaded).split(), strict=True)
        return TopDocs.joined([a.merged(b, whole).at(slice(plan.k)) for a, b in pairs])

    def rescore(
        self, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray], plan: Plan
    ) -> TopDocs:
        answers = []
        for query, own in zip(queries, rows, strict=True):
            fitted = plan._replace(k=max(1, min(len(own), plan.k)))
            answers.append(self.search((query,), fitted, bitsets.of(own, self._size)))
        return TopDocs.joined(answers)

    def _by_ordinal(self, allowed: np.ndarray | None) -> np.ndarray | None:
        """A bool mask. It is cached, since a batch must share one mask object."""
        if allowed is None:
            return None
        if (last := self._last_mask) is None or last[0] is not allowed:
            last = self._last_mask = allowed, bitsets.as_mask(allowed, 0, self._size)[self._rows]
        return last[1]
