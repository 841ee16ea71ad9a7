"""Measures what the cluster adds to a search, beside a bare grpcio server, and prints JSON.

    python scripts/cluster_benchmark.py INDEX --queries Q.npz [--texts queries.jsonl]

Q.npz holds `ids` and `q` [queries, tokens, dim]. Clients, coordinator and shards all run on this
machine, so they share its cores. Start times assume that an earlier run has filled the caches.

The bare server has the generated stubs and no logic. It is sent the same request as the cluster,
and answers with one of the cluster's responses. Each figure is the median of several turns, and
the servers that are compared take their turns alternately.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import subprocess
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import grpc
import numpy as np
import psutil
from bench.server import COMMAND, Server, serving

from cluster.quality.evaluation import load_queries
from coordinator import Searcher
from latefleet import AsyncClient, Client, LatefleetError, SearchResult, wire
from latefleet.api.requests import Query, check_query
from latefleet.api.specs import search_spec
from latefleet.cores import usable_cores
from latefleet.v1 import retrieval_pb2, retrieval_pb2_grpc, shard_pb2, shard_pb2_grpc

TURNS, CLIENTS, BATCH, STREAMS = 3, 64, 64, 8
WARM_UP_QUERIES = 20
bytecode_folder = cache(TemporaryDirectory)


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


def serve_bare(response: bytes, ports: Any) -> None:
    message = retrieval_pb2.SearchResponse.FromString(response)
    reply = shard_pb2.ShardReply(texts=[message.hits[0].text.encode()])

    class Bare(retrieval_pb2_grpc.RetrievalServicer, shard_pb2_grpc.ShardServicer):
        def Search(self, request: Any, context: Any) -> Any:
            return message

        def Exchange(self, requests: Any, context: Any) -> Any:
            return (reply for _ in requests)

    server = grpc.server(ThreadPoolExecutor(16))
    retrieval_pb2_grpc.add_RetrievalServicer_to_server(Bare(), server)
    shard_pb2_grpc.add_ShardServicer_to_server(Bare(), server)
    ports.put(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


@contextmanager
def bare_server(like: Server, query: Query) -> Iterator[Server]:
    with grpc.insecure_channel(like.address) as channel:
        request = wire.encode_search(check_query(query), search_spec(10))
        response = retrieval_pb2_grpc.RetrievalStub(channel).Search(request).SerializeToString()
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=serve_bare, args=(response, ports := spawning.Queue()))
    process.start()
    try:
        yield Server(f"127.0.0.1:{ports.get()}", 0.0, psutil.Process(process.pid))
    finally:
        process.kill()


async def under_load(
    server: Server, queries: Sequence[Query], seconds: float, clients: int, batch: int = 0
) -> dict[str, float]:
    """Each client waits for its answer and asks again, by `SearchBatch` if `batch` is a size."""
    supply = cycle(queries)
    neighbours = server.coordinator.parent().children()
    groups = [server.coordinator], [each for each in neighbours if "ray::Shard" in each.name()]

    def cpu_ms() -> np.ndarray:
        return np.array([sum(sum(each.cpu_times()[:2]) for each in own) for own in groups]) * 1e3

    async def ask_until(end: float) -> int:
        answered = 0
        while perf_counter() < end:
            some = list(islice(supply, batch or 1))
            await (client.search_batch(some) if batch else client.search(some[0], use_cache=False))
            answered += len(some)
        return answered

    async def run(seconds: float) -> int:
        end = perf_counter() + seconds
        return sum(await asyncio.gather(*(ask_until(end) for _ in range(clients))))

    async with AsyncClient(server.address) as client:
        await run(0.2)
        start, before = perf_counter(), cpu_ms()
        answered = await run(seconds)
        own, shards = (cpu_ms() - before) / answered
        rate = answered / (perf_counter() - start)
        return {"cpu_ms": own, "shards_cpu_ms": shards, "per_second": rate}


async def bare_exchange(bare: Server, query: Query, seconds: float) -> dict[str, float]:
    """The caller's CPU time for a query on one stream, of several that each stand for a shard."""
    request = shard_pb2.ShardRequest()
    wire.fill_matrices(request.queries, [np.asarray(check_query(query))])
    apart = [("grpc.use_local_subchannel_pool", 1)]
    channels = [grpc.aio.insecure_channel(bare.address, apart) for _ in range(STREAMS)]
    streams = [shard_pb2_grpc.ShardStub(channel).Exchange() for channel in channels]

    async def exchange(stream: Any) -> None:
        await stream.write(request)
        await stream.read()

    await asyncio.gather(*map(exchange, streams))
    count, end, before = 0, perf_counter() + seconds, process_time()
    while perf_counter() < end:
        count += len(await asyncio.gather(*map(exchange, streams)))
    cpu_ms = (process_time() - before) * 1e3
    await asyncio.gather(*(channel.close() for channel in channels))
    return {"cpu_ms": cpu_ms / count}


async def in_turns(
    measures: dict[str, Callable[[], Awaitable[dict[str, float]]]],
) -> dict[str, dict[str, float]]:
    turns = [{name: await measure() for name, measure in measures.items()} for _ in range(TURNS)]
    return {
        name: {key: median(turn[name][key] for turn in turns) for key in figures}
        for name, figures in turns[0].items()
    }


async def vector_cost(server: Server, queries: Sequence[Query], seconds: float) -> dict[str, Any]:
    with Client(server.address) as client:
        figures = latency(client.search, queries, seconds)
    with bare_server(server, queries[0]) as bare:
        load = await in_turns(
            {
                "bare": lambda: under_load(bare, queries, seconds, CLIENTS),
                "many_clients": lambda: under_load(server, queries, seconds, CLIENTS),
                "batches": lambda: under_load(server, queries, seconds, 1, BATCH),
                "lone_client": lambda: under_load(server, queries, seconds, 1),
                "bare_exchange": lambda: bare_exchange(bare, queries[0], seconds / 2),
            }
        )
    ratios = {
        f"{name}_cpu_over_bare": load[name]["cpu_ms"] / load["bare"]["cpu_ms"]
        for name in ("many_clients", "batches")
    }
    return figures | load | ratios | {"serve_start_s": server.start_seconds}


def shard_time(index: str, queries: Sequence[Query], layouts: Sequence[int]) -> dict[int, Any]:
    """Summed over shards, in this process, and the share of the exhaustive top 10 that is kept."""
    searchers = {shards: Searcher.open(index, shards) for shards in layouts}
    exact = [{hit.id for hit in searchers[1].search(q, exhaustive=True).hits} for q in queries]
    times: dict[int, list[float]] = {shards: [] for shards in layouts}
    recall = {}
    for _ in range(TURNS):
        for shards, searcher in searchers.items():
            results = list(map(searcher.search, queries))
            times[shards].append(fmean(sum(s.latency_ms for s in r.trace.shards) for r in results))
            recall[shards] = fmean(
                len(best & {hit.id for hit in result.hits}) / len(best)
                for best, result in zip(exact, results, strict=True)
            )
    ms = {shards: median(each) for shards, each in times.items()}
    return {n: {"ms": ms[n], "over_one_shard": ms[n] / ms[1], "recall": recall[n]} for n in layouts}


async def command_time(
    server: Server, texts: Iterator[Query], source: Path | None = None
) -> dict[str, float]:
    """`latefleet search`, from `source` if it is given, with bytecode as after an install."""
    folder = bytecode_folder().name
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    environment |= {"PYTHONPATH": str(source.resolve())} if source else {}
    command, start = [*COMMAND, "search", "--", server.address, str(next(texts))], perf_counter()
    subprocess.check_output(command, cwd=source, env=environment)
    return {"seconds": perf_counter() - start}


async def against_baseline(
    index: str, source: Path, queries: Sequence[Query], texts: Sequence[Query], seconds: float
) -> dict[str, Any]:
    with serving(index, 2) as ours, serving(index, 2, source) as theirs:
        measures, unseen = {}, cycle(texts)  # by the query cache
        for name, server, code in (("ours", ours, None), ("baseline", theirs, source)):
            measures[name] = partial(under_load, server, queries, seconds, CLIENTS)
            if texts:
                measures[f"{name}_texts"] = partial(under_load, server, texts, seconds, CLIENTS)
                measures[f"{name}_command"] = partial(command_time, server, unseen, code)
        load = await in_turns(measures)
    return load | {"ratio": load["ours"]["per_second"] / load["baseline"]["per_second"]}


async def text_cost(server: Server, texts: Sequence[Query], seconds: float) -> dict[str, Any]:
    with Client(server.address) as client:
        figures = latency(partial(client.search, use_cache=False), texts, 2 * seconds)
    by_clients = {n: await under_load(server, texts, seconds, n) for n in (1, 8, CLIENTS)}
    command = await in_turns({"command": partial(command_time, server, cycle(texts))})
    return figures | {"by_clients": by_clients} | command


async def benchmark(options: argparse.Namespace) -> dict[str, Any]:
    index, seconds, layouts = options.index, options.seconds, sorted({1, *options.shards})
    queries = list(load_queries(options.queries).values())
    texts = list(load_queries(options.texts).values()) if options.texts else []
    report: dict[str, Any] = {
        "cores": usable_cores(),
        "in_process": latency(Searcher.open(index).search, queries, seconds),
        "summed_shard_time": shard_time(index, queries, layouts),
        "grpc": (served := {}),
    }
    for shards in layouts:
        logging.getLogger("bench").warning("Serving on %d shards", shards)
        with serving(index, shards) as server:
            figures = served[shards] = await vector_cost(server, queries, seconds)
            if shards == 2 and texts:
                report["text_on_2_shards"] = await text_cost(server, texts, seconds)
        if shards > 1:
            added = figures["lone_client"]["cpu_ms"] - served[1]["lone_client"]["cpu_ms"]
            figures["cpu_ms_per_added_shard"] = each = added / (shards - 1)
            figures["added_shard_over_bare_exchange"] = each / figures["bare_exchange"]["cpu_ms"]
    if options.baseline:
        source = options.baseline
        report["on_2_shards"] = await against_baseline(index, source, queries, texts, seconds)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("index")
    parser.add_argument("--queries", type=Path, required=True, help="query vectors, as .npz")
    parser.add_argument("--texts", type=Path, help="query texts, if the index has a model")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 8, 32])
    parser.add_argument("--baseline", type=Path, help="another checkout, to serve beside this one")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each turn")
    try:
        report = asyncio.run(benchmark(parser.parse_args()))
    except LatefleetError as error:
        parser.error(str(error))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
