"""Searches a shard's segments and its recent writes on the GPU, and merges the two."""

import threading
from collections.abc import Sequence

import numpy as np

from shard_worker.cascade import TopDocs
from shard_worker.cuda.backend import CudaBackend
from shard_worker.cuda.loading import load_beside
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan

_LOADED_VIEWS = 2  # searches stay on the last view for a moment after a write


class Segments:
    """A shard's back end before any write. It holds its latest views' writes on the GPU too."""

    def __init__(self, base: CudaBackend) -> None:
        self.search, self.rescore, self.warm = base.search, base.rescore, base.warm
        self._base, self._loading = base, threading.Lock()
        self._recent: dict[int, tuple[DocumentMap, CudaBackend]] = {}  # by the map's id

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "Overlay":
        return Overlay(self, whole, added)

    def recent(self, added: DocumentMap) -> CudaBackend:
        """Loads them for their first search, since many views never have one."""
        with self._loading:
            if (held := self._recent.pop(id(added), None)) is None:
                if len(self._recent) >= _LOADED_VIEWS:
                    del self._recent[next(iter(self._recent))]
                held = added, load_beside(self._base, added)
            self._recent[id(added)] = held
        return held[1]


class Overlay:
    def __init__(self, segments: Segments, whole: DocumentMap, added: DocumentMap) -> None:
        self._segments, self._whole, self._added = segments, whole, added
        self.extended, self.warm = segments.extended, segments.warm

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        found = self._segments.search(queries, plan, allowed)
        recent = self._segments.recent(self._added).search(queries, plan, allowed)
        return found.merged(recent, self._whole).first(plan.k)

    def rescore(
        self, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray], plan: Plan
    ) -> TopDocs:
        found = self._segments.rescore(queries, rows, plan)
        if len(found.rows) == sum(map(len, rows)):
            return found
        recent = self._segments.recent(self._added).rescore(queries, rows, plan)
        return found.merged(recent, self._whole).first(plan.k)
