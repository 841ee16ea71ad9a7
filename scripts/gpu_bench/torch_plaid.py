"""PLAID in plain torch, the baseline for the CUDA back end."""

import numpy as np
import torch

from gpu_bench.synthetic import NBITS, K
from latefleet.simd.dots import ROW_SCALE
from shard_worker.cuda.device import Device
from shard_worker.cuda.tables import Tables

PLAID_NCELLS, PLAID_THRESHOLD, PLAID_NDOCS = 1, 0.5, 256  # its settings for ten results


class TorchPlaid:
    """PLAID in half precision, with torch's own operations, on the same tensors."""

    def __init__(self, tables: Tables, device: Device) -> None:
        self._tables, self._device = tables, device
        self._centroids = (tables.centroids / ROW_SCALE).half()
        self._rotation, self._levels = tables.rotation, tables.levels.half()
        self._weights = tables.weight_values.half()

    def rotate(self, query: np.ndarray) -> torch.Tensor:
        return (torch.from_numpy(query).to(self._device.where) @ self._rotation).half()

    def search(self, query: np.ndarray) -> tuple[list[int], dict[str, float]]:
        tables, mark = self._tables, self._device.mark
        marks = {"": mark()}
        rotated = self.rotate(query)
        scores = self._centroids @ rotated.T
        cells = scores.topk(PLAID_NCELLS, dim=0).indices.unique()
        marks["centroid_probe"] = mark()
        starts = tables.lists.offsets[cells]
        entries, _ = self._runs(starts, tables.lists.offsets[cells + 1] - starts)
        ordinals = tables.lists.documents[entries].unique().long()
        marks["gather_token_hits"] = mark()
        counts = scores.amax(1) >= PLAID_THRESHOLD
        for only, depth in ((counts, PLAID_NDOCS), (None, PLAID_NDOCS // 4)):
            rough = torch.cat([self._prune(scores, only, run) for run in ordinals.split(2**14)])
            ordinals = ordinals[rough.topk(min(depth, len(rough))).indices]
        marks["centroid_prune"] = mark()
        best = ordinals[self.rescore(rotated, ordinals).topk(min(K, len(ordinals))).indices]
        marks["rescore"] = mark()
        hits, moments = best.tolist(), list(marks.values())
        spans = map(self._device.milliseconds, moments, moments[1:])
        return hits, dict(zip(list(marks)[1:], spans, strict=False))

    def rescore(self, rotated: torch.Tensor, ordinals: torch.Tensor) -> torch.Tensor:
        vector_rows, owners = self._vector_rows(ordinals)
        codes, weights, packed = (column[vector_rows] for column in self._tables.stored)
        planes = [(packed >> shift) & (2**NBITS - 1) for shift in range(0, 8, NBITS)]
        w_c, w_r = (self._weights[at][weights[:, at, None].int()] for at in range(2))
        vectors = w_c * self._centroids[codes] + w_r * self._levels[torch.cat(planes, 1).int()]
        return self._max_sim(vectors @ rotated.T, owners, len(ordinals))

    def _prune(
        self, scores: torch.Tensor, only: torch.Tensor | None, ordinals: torch.Tensor
    ) -> torch.Tensor:
        vector_rows, owners = self._vector_rows(ordinals)
        codes = self._tables.stored.codes[vector_rows]
        if only is not None:
            kept = only[codes].nonzero()[:, 0]
            codes, owners = codes[kept], owners[kept]
        return self._max_sim(scores[codes], owners, len(ordinals))

    def _vector_rows(self, ordinals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._runs(self._tables.starts[ordinals], self._tables.lengths[ordinals].long())

    @staticmethod
    def _runs(starts: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        owners = torch.repeat_interleave(lengths)
        shifts = starts - (lengths.cumsum(0) - lengths)
        return shifts[owners] + torch.arange(len(owners), device=owners.device), owners

    @staticmethod
    def _max_sim(similarities: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
        lengths = owners.bincount(minlength=count)
        best = torch.segment_reduce(similarities, "max", lengths=lengths, unsafe=True, initial=-1)
        return best.float().sum(1)
