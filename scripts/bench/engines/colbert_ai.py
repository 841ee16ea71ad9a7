"""colbert-ai, the reference PLAID."""

import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from colbert import Indexer, Searcher
from colbert.indexing import collection_indexer
from colbert.infra import ColBERTConfig, Run, RunConfig

from . import PEER_NBITS, Search, Settings, load_documents

_NAMES = ("ncells", "centroid_score_threshold", "ndocs")


def _settings(*rows: tuple[int, float, int]) -> list[Settings]:
    return [{}, *(dict(zip(_NAMES, row, strict=True)) for row in rows)]


# It rescores a quarter of ndocs, so ndocs is never below 4k.
SWEEP = {
    10: _settings(
        (1, 0.6, 64), (1, 0.5, 64), (1, 0.5, 128), (1, 0.45, 128), (2, 0.45, 128), (2, 0.4, 128),
        (2, 0.45, 96), (2, 0.45, 112), (2, 0.45, 192), (2, 0.45, 256), (4, 0.4, 512),
    ),
    100: _settings((1, 0.5, 400), (2, 0.45, 512), (8, 0.4, 400), (4, 0.4, 768), (4, 0.4, 2048)),
    1000: _settings((2, 0.5, 4000), (8, 0.4, 4000), (16, 0.4, 4000), (16, 0.4, 6144)),
}  # fmt: skip


def build(vectors: str, index: str, model: str) -> None:
    """It indexes only text, so each passage is its own position and encoding is a lookup."""
    documents = load_documents(vectors)

    class Lookup:
        def __init__(self, config: Any, checkpoint: Any) -> None:
            pass

        def encode_passages(self, passages: list[str]) -> tuple[torch.Tensor, list[int]]:
            chosen = [documents[int(passage)] for passage in passages]
            return torch.cat(chosen).float(), [len(document) for document in chosen]

    with (
        patch.object(collection_indexer, "CollectionEncoder", Lookup),
        patch.object(collection_indexer, "Checkpoint"),
    ):
        passages = [str(position) for position in range(len(documents))]
        index_passages(passages, index, model, dim=documents[0].shape[1])
    stored = json.loads(Path(index, "metadata.json").read_text())["num_embeddings"]
    assert stored == sum(map(len, documents)), "colbert-ai did not index the given vectors"


def index_passages(passages: list[str], index: str, model: str, **settings: int) -> None:
    config = ColBERTConfig(nbits=PEER_NBITS, index_path=index, **settings)
    # A child process would not see a caller's patches.
    with Run().context(RunConfig(root=index, nranks=1, avoid_fork_if_possible=True)):
        Indexer(model, config).index(Path(index).name, passages, overwrite=True)


def open_searcher(index: str, model: str) -> Searcher:
    return Searcher(index, checkpoint=model, collection=["unused"], verbose=0)


def open_index(index: str, model: str) -> Search:
    searcher = open_searcher(index, model)
    current = None

    def search(query: np.ndarray, k: int, settings: Settings) -> list[int]:
        nonlocal current
        if current != (k, settings):  # a search leaves its defaults for k in the shared config
            current = k, settings
            for name in _NAMES:
                setattr(searcher.config, name, settings.get(name))
        return searcher.dense_search(torch.from_numpy(query)[None], k)[0]

    return search
