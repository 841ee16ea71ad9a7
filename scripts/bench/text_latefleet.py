"""latefleet from text: queries to hits through a served cluster, and documents to vectors."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from coordinator import Searcher
from latefleet import Client
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.errors import DeadlineExceeded, Unavailable

from .builds import LATEFLEET_COMMAND
from .timing import load_queries, time_calls

SHARDS = 2
_START_SECONDS = 300


def search(index: str, queries: list[str], vectors: str, query_tokens: int) -> dict[str, Any]:
    """The latency of each way in."""
    encoded = load_queries(vectors)
    with _served(index, queries[0]) as client:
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


@contextmanager
def _served(index: str, query: str) -> Iterator[Client]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    arguments = ["serve", index, "--shards", str(SHARDS), "--listen", address]
    with subprocess.Popen([sys.executable, *LATEFLEET_COMMAND, *arguments]) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(address, query):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Unavailable("the server did not start")
                time.sleep(0.5)
            with Client(address) as client:
                yield client
        finally:
            server.terminate()


def _answers(address: str, query: str) -> bool:
    try:
        with Client(address) as client:
            client.search(query, timeout=5)
    except (Unavailable, DeadlineExceeded):
        return False
    return True
