"""Measures what the cluster adds to a search, and prints JSON.

    python scripts/cluster_benchmark.py INDEX --queries Q.npz [--texts queries.jsonl]

Q.npz holds `ids` and `q` [queries, tokens, dim]. Clients, coordinator and shards all run on this
machine, so they share its cores. Start times assume that an earlier run has filled the caches.
"""

import argparse
import asyncio
import json
import os
import subprocess
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from bench.server import COMMAND, Server, serving

from cluster.quality.evaluation import load_queries
from coordinator import Searcher
from latefleet import AsyncClient, Client, LatefleetError, SearchResult
from latefleet.api.requests import Query

WARM_UP_QUERIES = 20


def latency(
    search: Callable[[Query], SearchResult], queries: Sequence[Query], seconds: float
) -> dict[str, Any]:
    """One client, one query after another."""
    for query in queries[:WARM_UP_QUERIES]:
        search(query)
    times, traces = [], []
    end = perf_counter() + seconds
    for query in cycle(queries):
        start = perf_counter()
        traces.append(search(query).trace)
        times.append((perf_counter() - start) * 1e3)
        if start > end:
            break
    p50, p95 = np.percentile(times, [50, 95])
    return {
        "searches": len(times),
        "p50_ms": p50,
        "p95_ms": p95,
        "median_unaccounted_share": median(t.stages["unaccounted"] / t.latency_ms for t in traces),
        "median_stages_ms": {
            name: median(trace.stages.get(name, 0.0) for trace in traces)
            for name in traces[0].stages
        },
        "mean_vectors_rescored": np.mean([trace.vectors_rescored for trace in traces]),
    }


def throughput(address: str, queries: Sequence[Query], seconds: float) -> dict[int, float]:
    """Queries a second, by the number of clients that each wait for an answer and ask again."""
    supply = cycle(queries)

    async def ask_until(client: AsyncClient, end: float) -> int:
        answered = 0
        while perf_counter() < end:
            await client.search(next(supply))
            answered += 1
        return answered

    async def measure(clients: int) -> float:
        async with AsyncClient(address) as client:
            await asyncio.gather(*(client.search(next(supply)) for _ in range(clients)))
            start = perf_counter()
            counts = await asyncio.gather(
                *(ask_until(client, start + seconds) for _ in range(clients))
            )
            return sum(counts) / (perf_counter() - start)

    return {clients: asyncio.run(measure(clients)) for clients in (1, 8, 64)}


def vector_cost(server: Server, queries: Sequence[Query], seconds: float) -> dict[str, Any]:
    with Client(server.address) as client:
        before = sum(server.coordinator.cpu_times()[:2])
        figures = latency(client.search, queries, seconds)
        cpu_ms = (sum(server.coordinator.cpu_times()[:2]) - before) * 1e3
    per_query = cpu_ms / (figures["searches"] + len(queries[:WARM_UP_QUERIES]))
    return figures | {
        "serve_start_s": server.start_seconds,
        "coordinator_cpu_ms_per_query": per_query,
    }


def text_cost(server: Server, texts: Sequence[Query], seconds: float) -> dict[str, Any]:
    def command_seconds(text: Query) -> float:
        start = perf_counter()
        subprocess.check_output([*COMMAND, "search", "--", server.address, str(text)])
        return perf_counter() - start

    with Client(server.address) as client:
        figures = latency(client.search, texts, 2 * seconds)
    return figures | {
        "queries_per_second": throughput(server.address, texts, seconds),
        "command_line_search_s": median(map(command_seconds, texts[:5])),
    }


def benchmark(
    index: str, queries: Sequence[Query], texts: Sequence[Query], seconds: float
) -> dict[str, Any]:
    report: dict[str, Any] = {"cores": os.cpu_count(), "in_process": {}, "grpc": {}}
    for shards in (1, 2):
        report["in_process"][shards] = latency(
            Searcher.open(index, shards).search, queries, seconds / 2
        )
    for shards in (1, 2, 4):
        with serving(index, shards) as server:
            figures = report["grpc"][shards] = vector_cost(server, queries, seconds)
            if shards == 2:
                figures["queries_per_second"] = throughput(server.address, queries, seconds)
                if texts:
                    report["text_on_2_shards"] = text_cost(server, texts, seconds)
    added = report["grpc"][2]["p50_ms"] - report["in_process"][1]["p50_ms"]
    one, four = (report["grpc"][shards]["coordinator_cpu_ms_per_query"] for shards in (1, 4))
    return report | {
        "grpc_2_shards_minus_in_process_ms": added,
        "coordinator_cpu_ms_per_added_shard": (four - one) / 3,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("index")
    parser.add_argument("--queries", type=Path, required=True, help="query vectors, as .npz")
    parser.add_argument("--texts", type=Path, help="query texts, if the index has a model")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each measurement")
    arguments = parser.parse_args()
    try:
        queries = list(load_queries(arguments.queries).values())
        texts = list(load_queries(arguments.texts).values()) if arguments.texts else []
        report = benchmark(arguments.index, queries, texts, arguments.seconds)
    except LatefleetError as error:
        parser.error(str(error))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
