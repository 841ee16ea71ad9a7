"""latefleet from text: queries to hits through a served cluster, and documents to vectors."""

import os
import time
from functools import partial
from typing import Any

from coordinator import Searcher
from latefleet import Client
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder

from .server import serving
from .timing import load_queries, time_calls

SHARDS = 2


def search(index: str, queries: list[str], vectors: str, query_tokens: int) -> dict[str, Any]:
    """The latency of each way in."""
    encoded = load_queries(vectors)
    with serving(index, SHARDS) as server, Client(server.address) as client:
        cut = partial(client.search, query_maxlen=query_tokens)
        latencies = {
            "text over gRPC": time_calls(cut, queries)[1],
            "text over gRPC, long queries kept whole": time_calls(client.search, queries)[1],
            "vectors over gRPC": time_calls(client.search, encoded)[1],
        }
    local = Searcher.open(index, shards=1)
    return latencies | {"vectors in process": time_calls(local.search, encoded)[1]}


def encode(documents: list[str], document_tokens: int) -> dict[str, Any]:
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
