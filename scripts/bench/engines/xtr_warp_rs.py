"""xtr-warp-rs: WARP, which scores only the probed cells' vectors and imputes the rest."""

import numpy as np
import torch
from xtr_warp import XTRWarp

from . import PEER_NBITS, Search, SearchBatch, Settings, load_documents, one_by_one


def _settings(*rows: tuple[int, int]) -> list[Settings]:
    return [
        {},
        *(
            {"nprobe": cells, "t_prime": t_prime, "centroid_score_threshold": 0.0}
            for cells, t_prime in rows
        ),
    ]


SWEEP = {
    10: _settings((8, 5_000), (16, 10_000), (32, 10_000), (64, 20_000), (128, 40_000)),
    100: _settings((4, 5_000), (8, 10_000), (16, 10_000), (32, 20_000), (128, 40_000)),
    1000: _settings((4, 5_000), (8, 10_000), (16, 10_000), (32, 20_000), (128, 40_000)),
}


def build(vectors: str, index: str, model: str, device: str = "cpu") -> None:
    XTRWarp(index).create(
        load_documents(vectors), device=device, nbits=PEER_NBITS, show_progress=False
    )


def kmeans_of(centroids: torch.Tensor) -> tuple[str, object]:
    return "xtr_warp.search.compute_kmeans", (centroids, centroids.shape[1])


def open_index(index: str, model: str) -> Search:
    return one_by_one(open_batches(index, "cpu"))


def open_batches(index: str, device: str) -> SearchBatch:
    engine = XTRWarp(index).load(device)

    def search(queries: np.ndarray, k: int, settings: Settings) -> list[list[int]]:
        batch = torch.from_numpy(queries)
        found = engine.search(batch, top_k=k, num_threads=1, show_progress=False, **settings)
        return [[position for position, _ in hits] for hits in found]

    return search
