"""One module for each engine, each imported only in the process that runs that engine.

Each has `SWEEP` (k to the settings worth trying; {} is the engine's default) and
`open_index(index, model)`, which returns a `Search`. A peer also has `build`, and
`kmeans_of(centroids)`: the name of its k-means function, and what that would return for them.
One that runs on a GPU also has `open_batches(index, device)`, which returns a `SearchBatch`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Settings = dict[str, Any]
Search = Callable[[np.ndarray, int, Settings], Sequence[Any]]  # query [n, dim], k: best first
SearchBatch = Callable[[np.ndarray, int, Settings], Sequence[Sequence[Any]]]  # [queries, n, dim]

OURS = "latefleet"
BASELINE = "baseline"  # another checkout of latefleet
PEERS = ("colbert-ai", "fast-plaid", "xtr-warp-rs")
PEER_NBITS = 2


def module_of(engine: str) -> str:
    return f"engines.{engine.replace('-', '_')}"


def one_by_one(search_batch: SearchBatch) -> Search:
    return lambda query, k, settings: search_batch(query[None], k, settings)[0]


def load_documents(vectors: str) -> list[Any]:
    """A vectors folder as the peers take it: one tensor a document."""
    import torch

    lengths = np.load(f"{vectors}/lengths.npy").tolist()
    return list(torch.from_numpy(np.load(f"{vectors}/vectors.npy")).split(lengths))


def fingerprints(vectors: np.ndarray) -> np.ndarray:
    """A hash of each float16 row."""
    words = vectors.view(np.uint64)
    return words @ (
        np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64) | 1
    )
