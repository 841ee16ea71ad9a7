"""colbert-ai, the reference PLAID: its builds and searches, from vectors and from text."""

import json
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from colbert import Indexer, Searcher
from colbert.indexing import collection_indexer
from colbert.indexing.collection_encoder import CollectionEncoder
from colbert.infra import ColBERTConfig, Run, RunConfig

from ..timing import time_calls
from . import PEER_NBITS, Search, Settings, load_documents

_NAMES = ("ncells", "centroid_score_threshold", "ndocs")
_BATCH = 8  # on a few documents, its default of 64 pads them all to the longest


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


def kmeans_of(centroids: torch.Tensor) -> tuple[str, Any]:
    return "colbert.indexing.collection_indexer.compute_faiss_kmeans", centroids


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


def measure_text(
    index: str, model: str, queries: list[str], documents: list[str], document_tokens: int
) -> dict[str, Any]:
    searcher = open_searcher(index, model)
    _, latency = time_calls(searcher.search, queries)
    searcher.checkpoint.doc_tokenizer.doc_maxlen = document_tokens
    searcher.config.index_bsize = _BATCH
    encoder = CollectionEncoder(searcher.config, searcher.checkpoint)
    encoder.encode_passages(documents[:2])
    start = time.perf_counter()
    vectors, _ = encoder.encode_passages(documents)
    return {"search": latency, "seconds": time.perf_counter() - start, "vectors": len(vectors)}


def build_from_text(documents: list[str], index: str, model: str, document_tokens: int) -> None:
    index_passages(documents, index, model, doc_maxlen=document_tokens, index_bsize=_BATCH)
