"""An index larger than memory: built, verified, searched from a cold disk, and rescaled."""

import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from bench.server import serving
from bench.synthetic import MEAN_LENGTH
from bench.timing import latency, recall
from bench.usage import evict, memory_of
from drill.load import SteadyLoad

from latefleet import Client, DamagedIndex, SearchResult, SearchSettings
from latefleet.cores import usable_cores
from latefleet.index.partition import DocumentRange, split
from latefleet.index.reader import Index
from latefleet.index.verification import verify_index
from shard_worker.shard import Shard

from .corpora import LongDocuments, build_once

STEPS = ("build", "verify", "truth", "serve")
K = 10
_SLICE_VECTORS = 2**25  # few enough to stay in the page cache while every query reads them
Figures = dict[str, Any]


def run(
    folder: Path, real: Path, queries: np.ndarray, vectors: int, nbits: int, steps: Sequence[str]
) -> Iterator[Figures]:
    index = folder / f"billion-{vectors}-{nbits}-bit"
    if "build" in steps:
        # Cutting the longest documents short loses a few vectors, which the extra ones make up.
        documents = -(-vectors * 1001 // (1000 * MEAN_LENGTH))
        yield build_once(LongDocuments(real, documents), index, nbits)
    status = Index.open(index).status()
    yield {name: getattr(status, name) for name in ("documents", "vectors", "bytes")}
    if "verify" in steps:
        start, verified = time.perf_counter(), verify_index(index)
        if verified.damaged:
            raise DamagedIndex(f"{index} is damaged: {verified.damaged}")
        yield {"verified_bytes": verified.bytes, "seconds": time.perf_counter() - start}
    truth = index.with_name(f"{index.name}-truth-{len(queries)}.json")
    if {"truth", "serve"} & set(steps) and not truth.exists():
        start = time.perf_counter()
        truth.write_text(json.dumps(exhaustive_top(Index.open(index), queries)))
        yield {"exhaustive_queries": len(queries), "seconds": time.perf_counter() - start}
    if "serve" in steps:
        yield from _serve(index, queries, json.loads(truth.read_text()))


def exhaustive_top(index: Index, queries: np.ndarray) -> list[list[str]]:
    """Each query's best K documents by their stored vectors, from one pass over the disk."""
    settings, batch = SearchSettings(k=K, exhaustive=True), list(queries.astype(np.float32))

    def search(ranges: list[DocumentRange]) -> list[list[tuple[float, str]]]:
        found = Shard(index, ranges).search_batch(batch, settings)
        hits = list(zip((-found.scores).tolist(), found.ids, strict=True))
        return [hits[found.offsets[at] : found.offsets[at + 1]] for at in range(len(batch))]

    with ThreadPoolExecutor(usable_cores()) as pool:
        slices = list(pool.map(search, split(index, 1 + index.vectors // _SLICE_VECTORS)))
    merged = (sorted(hit for hits in own for hit in hits) for own in zip(*slices, strict=True))
    return [[id_ for _, id_ in hits[:K]] for hits in merged]


def _serve(index: Path, queries: np.ndarray, truth: list[list[str]]) -> Iterator[Figures]:
    with serving(str(index), 4) as server, Client(server.address) as client:
        yield {"shards": 4, "start_seconds": server.start_seconds}
        yield from _searches(client, index, queries, truth)
        with SteadyLoad(server.address, list(queries), _has_k_distinct_hits, clients=2) as load:
            start = time.perf_counter()
            client.scale(2, timeout=3600)
            seconds = time.perf_counter() - start
        yield {"rescaled_to": 2, "seconds": seconds, **load.figures()}
        yield from _searches(client, index, queries, truth)


def _searches(
    client: Client, index: Path, queries: np.ndarray, truth: list[list[str]]
) -> Iterator[Figures]:
    """Searches each query with the index out of the page cache, and then again at once."""
    shards = [psutil.Process(shard.pid) for shard in client.status().shards]
    client.search(-queries[0], timeout=600)  # opens the connections, on other parts of the index
    cold, warm, read, kept, found = [], [], [], [], []
    for query in queries:
        kept.append(evict(index, [shard.pid for shard in shards]))
        before = _bytes_read(shards)
        for times in (cold, warm):
            start = time.perf_counter()
            result = client.search(query, k=K, use_cache=False, timeout=600)
            times.append(time.perf_counter() - start)
        read.append(_bytes_read(shards) - before)
        found.append([hit.id for hit in result.hits])
    yield {
        "shards": len(shards),
        "cold": latency(cold),
        "warm": latency(warm),
        "median_bytes_read": float(np.median(read)),
        "most_bytes_read": max(read),
        "most_bytes_not_evicted": max(kept),
        "recall": recall(found, truth, K),
        "shards_private_bytes": sum(memory_of(each.pid)["private"] for each in shards),
    }


def _bytes_read(processes: list[psutil.Process]) -> int:
    return sum(process.io_counters().read_bytes for process in processes)


def _has_k_distinct_hits(position: int, result: SearchResult) -> bool:
    return len({hit.id for hit in result.hits}) == K
