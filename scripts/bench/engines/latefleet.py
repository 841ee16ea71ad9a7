"""latefleet: from vectors in process on one shard, and from text through a served cluster."""

import os
import time
from functools import partial
from typing import Any

import numpy as np

from coordinator import Searcher
from latefleet import Client
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder

from ..server import serving
from ..timing import load_queries, time_calls
from . import Search, Settings

_EFFORTS = (0.05, 0.1, 0.14, 0.2, 0.35, 0.5, 0.7, 1.5, 2, 4, 8)
_TEXT_SHARDS = 2

SWEEP = {k: [{}, *({"effort": effort} for effort in _EFFORTS)] for k in (10, 100, 1000)}


def open_index(index: str, model: str) -> Search:
    searcher = Searcher.open(index, shards=1)

    def search(query: np.ndarray, k: int, settings: Settings) -> list[str]:
        return [hit.id for hit in searcher.search(query, k=k, **settings).hits]

    return search


def search_text(index: str, queries: list[str], vectors: str, query_tokens: int) -> dict[str, Any]:
    """The latency of text and vector queries, over gRPC and in process."""
    encoded = load_queries(vectors)
    with serving(index, _TEXT_SHARDS) as server, Client(server.address) as client:
        whole = partial(client.search, use_cache=False)
        cut = partial(whole, query_maxlen=query_tokens)
        latencies = {
            "text over gRPC": time_calls(cut, queries)[1],
            "text over gRPC, long queries kept whole": time_calls(whole, queries)[1],
            "vectors over gRPC": time_calls(client.search, encoded)[1],
        }
    local = Searcher.open(index, shards=1)
    return latencies | {"vectors in process": time_calls(local.search, encoded)[1]}


def encode_text(documents: list[str], document_tokens: int) -> dict[str, Any]:
    encoder = Encoder(resolve(), threads=len(os.sched_getaffinity(0)))
    encoder.encode_documents(documents[:2], document_tokens)
    start = time.perf_counter()
    encoded = encoder.encode_documents(documents, document_tokens)
    seconds = time.perf_counter() - start
    windows = [
        each for text in documents for each in encoder.tokenizer.document(text, document_tokens)
    ]
    tokens = sum(len(window.ids) for window in windows)
    return {"seconds": seconds, "vectors": sum(map(len, encoded)), "tokens": tokens}
