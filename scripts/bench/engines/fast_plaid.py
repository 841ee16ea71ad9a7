"""fast-plaid: PLAID in Rust, on libtorch."""

import numpy as np
import torch
from fast_plaid.search import FastPlaid

from . import PEER_NBITS, Search, SearchBatch, Settings, load_documents, one_by_one


def _settings(*rows: tuple[int, int]) -> list[Settings]:
    return [{}, *({"n_ivf_probe": cells, "n_full_scores": depth} for cells, depth in rows)]


# It rescores a quarter of n_full_scores.
SWEEP = {
    10: _settings((1, 64), (1, 128), (2, 128), (2, 256), (4, 512)),
    100: _settings((1, 400), (2, 512), (4, 1024)),
    1000: _settings((2, 4000), (16, 6144)),
}


def build(vectors: str, index: str, model: str, device: str = "cpu") -> None:
    # start_from_scratch would keep a copy of a small corpus's raw vectors in the index.
    FastPlaid(index, device=device).create(
        load_documents(vectors), nbits=PEER_NBITS, start_from_scratch=0
    )


def kmeans_of(centroids: torch.Tensor) -> tuple[str, object]:
    return "fast_plaid.search.fast_plaid.compute_kmeans", centroids.half()


def open_index(index: str, model: str) -> Search:
    return one_by_one(open_batches(index, "cpu"))


def open_batches(index: str, device: str) -> SearchBatch:
    engine = FastPlaid(index, device=device)

    def search(queries: np.ndarray, k: int, settings: Settings) -> list[list[int]]:
        batch = torch.from_numpy(queries)
        found = engine.search(batch, top_k=k, show_progress=False, **settings)
        return [[position for position, _ in hits] for hits in found]

    return search
