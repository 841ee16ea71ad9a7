"""Measurements of latefleet alone: its defaults, shard counts, memory and a cold cache."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import psutil

from coordinator import Searcher
from latefleet.api.results import Document, SearchResult
from latefleet.index.reader import Index
from latefleet.index.writer import write_index

from .timing import latency, load_queries, load_truth, recall, time_calls
from .usage import evict, private_bytes

_SHARD_COUNTS = (1, 8)
_DEPTHS: list[dict[str, Any]] = [
    {},
    *({"ndocs": ndocs} for ndocs in (10, 12, 16, 24, 32, 64)),
    # Each shard's share of ndocs has a floor, so only effort reaches lower recalls on many shards.
    *({"effort": effort} for effort in (0.02, 0.05, 0.1, 0.2, 0.5, 2)),
]
_COLD_QUERIES = 30


def defaults(index: str, ids: str, cases: list[dict]) -> list[dict[str, Any]]:
    """Recall of the defaults against the original and the stored vectors, and stage times."""
    searcher, names = Searcher.open(index, shards=1), json.loads(Path(ids).read_text())
    rows = []
    for case in cases:
        k, truth = case["k"], load_truth(case["truth"], names)
        stored = np.load(case["exhaustive"])["ids"].tolist()
        queries = load_queries(case["queries"])
        for query in queries:  # brings the index into the page cache
            searcher.search(query, k=k)
        results, timing = time_calls(partial(searcher.search, k=k), queries)
        traces = [result.trace for result in results]
        rows.append(
            {
                "query_set": case["query_set"],
                "k": k,
                "recall": recall(_ids(results), truth, k),
                "recall_vs_stored": recall(_ids(results), stored, k),
                "codec_ceiling": recall((best[:k] for best in stored), truth, k),
                **timing,
                "p95_over_p50": timing["p95_ms"] / timing["p50_ms"],
                "vectors_rescored": mean(trace.vectors_rescored for trace in traces),
                "stages_ms": {
                    stage: median(trace.stages.get(stage, 0.0) for trace in traces)
                    for stage in traces[0].stages
                },
            }
        )
    return rows


def shards(index: str, ids: str, case: dict) -> list[dict[str, Any]]:
    """Vectors rescored against recall, as the index is split."""
    queries, k = load_queries(case["queries"]), case["k"]
    truth = load_truth(case["truth"], json.loads(Path(ids).read_text()))
    rows = []
    for count in _SHARD_COUNTS:
        searcher = Searcher.open(index, shards=count)
        for settings in _DEPTHS:
            results = [searcher.search(query, k=k, **settings) for query in queries]
            rows.append(
                {
                    "shards": count,
                    "settings": settings,
                    "recall": recall(_ids(results), truth, k),
                    "vectors_rescored": mean(each.trace.vectors_rescored for each in results),
                    "pruned_docs_kept": mean(each.trace.pruned_docs_kept for each in results),
                    "shard_ms": median(sum(s.latency_ms for s in r.trace.shards) for r in results),
                }
            )
    return rows


def memory(index: str, case: dict) -> list[dict[str, Any]]:
    """The private memory that opening and searching the index adds to a warm runtime's."""
    queries, opened = load_queries(case["queries"]), Index.open(index)
    nbits, vectors = opened.nbits, opened.vectors
    del opened
    with tempfile.TemporaryDirectory() as folder:
        documents = [Document(str(position)) for position in range(len(queries))]
        write_index(Path(folder, "index"), documents, list(queries), nbits=nbits)
        small = Searcher.open(Path(folder, "index"), shards=1)
        small.search(queries[0])
        runtime = private_bytes()
        searcher = Searcher.open(index, shards=1)
        for query in queries:
            searcher.search(query, k=case["k"])
        added = private_bytes() - runtime
    return [{"runtime_bytes": runtime, "index_bytes": added, "bytes_per_vector": added / vectors}]


def cold(index: str, case: dict) -> list[dict[str, Any]]:
    """Latency with the index dropped from the page cache before every query."""
    searcher, queries = Searcher.open(index, shards=1), load_queries(case["queries"])
    searcher.search(queries[-1])
    process = psutil.Process()
    elapsed, read = [], []
    for query in queries[:_COLD_QUERIES]:
        evict(Path(index))
        before, start = process.io_counters().read_bytes, time.perf_counter()
        searcher.search(query, k=case["k"])
        elapsed.append(time.perf_counter() - start)
        read.append(process.io_counters().read_bytes - before)
    return [{**latency(elapsed), "median_disk_bytes": float(np.median(read))}]


def _ids(results: list[SearchResult]) -> list[list[str]]:
    return [[hit.id for hit in result.hits] for result in results]
