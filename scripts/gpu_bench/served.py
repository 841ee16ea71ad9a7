"""Serves the index that was built from text, and times searches, writes and `scale` over gRPC."""

import asyncio
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, islice
from time import perf_counter, sleep
from typing import Any

import numpy as np
import psutil
from bench.server import Server, serving
from bench.timing import recall, time_calls
from cluster_benchmark import latency, under_load
from drill.load import SteadyLoad

from latefleet import Client, SearchResult
from latefleet.api.requests import Query
from latefleet.cores import usable_cores

from .inputs import GROUPS, read_corpus, read_queries
from .parts import Figures, Setup

_TOLERANCE = 0.01  # of a score; `get` rounds the vectors
_LEAST_FOUND = 0.8
_CHECKED_QUERIES = 32
_CONNECTIONS, _CALLS = 8, 4  # of a client process, and at once on each connection
_CORES_A_CLIENT_PROCESS = 3
_LONG_CALL_SECONDS = 600  # the limit on the part comes first
_ONE_PASSAGE = 256  # vectors; a longer document may score as its best passage
_WRITTEN = 1000


def serve(setup: Setup) -> Iterator[Figures]:
    """The server has the default layout, and runs until the parts that use it have ended."""
    with serving_on_device(setup, "index", 1) as server, Client(server.address) as client:
        devices = _devices(client)
        yield {
            "start_s": server.start_seconds,
            "address": server.address,
            "coordinator": server.coordinator.pid,
            "devices": devices,
            "checks": {"on_device": _is_on_device(setup, devices, 1)},
        }


def text_search(setup: Setup) -> Figures:
    return _searches(setup, setup.passed["serve"], read_queries(setup))


def vector_search(setup: Setup) -> Figures:
    with _connect(setup) as client:
        queries = client.encode(read_queries(setup))
        some = queries[:_CHECKED_QUERIES]
        exhaustive = partial(client.search, exhaustive=True, timeout=_LONG_CALL_SECONDS)
        exact = [_ids(exhaustive(query)) for query in some]
        kept = recall(map(_ids, client.search_batch(some)), exact, 10)
    return _searches(setup, setup.passed["serve"], queries) | {"kept_of_exhaustive": kept}


def filters(setup: Setup) -> Figures:
    """Each query has a filter of its own, which its document passes."""
    figures: Figures = {"checks": {}}
    with _connect(setup) as client:
        queries = client.encode(read_queries(setup))
        for groups in (1, GROUPS // 2):
            name = f"{groups / GROUPS:.0%}"
            passing = [[(n + more) % GROUPS for more in range(groups)] for n in range(len(queries))]
            results, figures[name] = time_calls(
                lambda each: client.search(each[0], filter={"group": {"in": each[1]}}),
                list(zip(queries, passing, strict=True)),
                setup.seconds / 2,
            )
            obeyed = all(
                hit.metadata["group"] in wanted
                for result, wanted in zip(results, passing, strict=False)
                for hit in result.hits
            )
            figures["checks"][name] = obeyed and all(_checks(client, queries, results).values())
    return figures


def writes(setup: Setup) -> Figures:
    """Copies of the first documents must be found beside them, until they are deleted."""
    originals = read_corpus(setup, min(_WRITTEN, setup.documents // 5 + 1))
    copies = [{"id": f"copy-{each['id']}", "text": each["text"]} for each in originals]
    with _connect(setup) as client:
        queries = client.encode(read_queries(setup))

        def copies_found(generation: int) -> float:
            results = client.search_batch(queries[: len(copies)], min_generation=generation)
            return recall(map(_ids, results), [[each["id"]] for each in copies], 1)

        _, one = time_calls(lambda copy: client.upsert([copy]), copies[:20], setup.seconds)
        written, upsert_s = _timed(client.upsert, copies)
        found = copies_found(written.generation)
        recent = _searches(setup, setup.passed["serve"], queries)
        with _steady_load(setup, client) as load:
            compacted, compact_s = _timed(client.compact, timeout=_LONG_CALL_SECONDS)
            found_later = copies_found(compacted.generation)
        devices = _devices(client)
        left = copies_found(client.delete([each["id"] for each in copies]).generation)
    checks = recent.pop("checks") | {
        "written": min(found, found_later) >= _LEAST_FOUND,
        "deleted": left == 0,
        "undisturbed": _is_undisturbed(load),
        "on_device": _is_on_device(setup, devices, 1),
    }
    return {
        "upsert_one": one,
        "upsert": {"documents": len(copies), "seconds": upsert_s},
        "with_recent_writes": recent,
        "compact_s": compact_s,
        "while_compacting": load.figures(),
        "checks": checks,
    }


def scale(setup: Setup) -> Figures:
    with _connect(setup) as client:
        with _steady_load(setup, client) as load:
            _, seconds = _timed(client.scale, shards=2)
        devices = _devices(client)
    checks = {"undisturbed": _is_undisturbed(load), "on_device": _is_on_device(setup, devices, 2)}
    return {"scale_s": seconds, "meanwhile": load.figures(), "devices": devices, "checks": checks}


def two_shards(setup: Setup) -> Figures:
    """A second server, which finds its kernels compiled."""
    with serving_on_device(setup, "index", 2) as server, Client(server.address) as client:
        where = {"address": server.address, "coordinator": server.coordinator.pid}
        figures, devices = _searches(setup, where, read_queries(setup)), _devices(client)
    figures["checks"]["on_device"] = _is_on_device(setup, devices, 2)
    return {"start_s": server.start_seconds, "devices": devices} | figures


def serving_on_device(setup: Setup, index: str, shards: int) -> AbstractContextManager[Server]:
    return serving(str(setup.folder / index), shards, flags=["--device", setup.device])


def _connect(setup: Setup) -> Client:
    return Client(setup.passed["serve"]["address"])


def _devices(client: Client) -> list[str]:
    return [shard.device for shard in client.status().shards]


def _is_on_device(setup: Setup, devices: list[str], shards: int) -> bool:
    wanted = "all on the GPU" if setup.device == "cuda" else "cpu"
    return len(devices) == shards and all(wanted in device for device in devices)


def _searches(setup: Setup, server: Figures, queries: Sequence[Query]) -> Figures:
    figures = measure_searches(setup, server, queries)
    with Client(server["address"]) as client:
        results = [client.search(query, use_cache=False) for query in queries]
        texts = [query for query in queries if isinstance(query, str)]
        checks = _checks(client, client.encode(texts) if texts else queries, results)
    return figures | {"checks": checks}


def measure_searches(setup: Setup, server: Figures, queries: Sequence[Query]) -> Figures:
    """From one client, and then from many. The query cache is never used."""
    with Client(server["address"]) as client:
        alone = latency(partial(client.search, use_cache=False), queries, setup.seconds / 2)
    processes = max(1, usable_cores() // _CORES_A_CLIENT_PROCESS)
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(processes, spawning) as pool:
        barrier = manager.Barrier(processes + 1, timeout=_LONG_CALL_SECONDS)
        loads = pool.map(partial(_load, server, queries, setup.seconds), [barrier] * processes)
        barrier.wait()
        busy = _busy_cores(psutil.Process(server["coordinator"]), setup.seconds)
        rate = sum(loads)
    many = {"clients": processes * _CONNECTIONS * _CALLS, "queries_a_second": rate}
    return alone | many | {"busy_cores": busy}


def _busy_cores(coordinator: psutil.Process, seconds: float) -> dict[str, list[float]]:
    """How many cores each process uses, over the next `seconds`."""
    actors = coordinator.parent().children()
    groups = {
        "coordinators": [each for each in actors if each.name().startswith("ray::Coord")],
        "shards": [each for each in actors if each.name().startswith("ray::Shard")],
        "clients": psutil.Process().children(),
    }
    for process in chain(*groups.values()):
        process.cpu_percent()
    sleep(seconds)
    return {name: [each.cpu_percent() / 100 for each in group] for name, group in groups.items()}


def _load(where: Figures, queries: Sequence[Query], seconds: float, barrier: Any) -> float:
    server = Server(where["address"], 0.0, psutil.Process(where["coordinator"]))

    async def run() -> float:
        loads = (under_load(server, queries, seconds, _CALLS) for _ in range(_CONNECTIONS))
        return sum(load["per_second"] for load in await asyncio.gather(*loads))

    barrier.wait()
    return asyncio.run(run())


def _checks(client: Client, queries: Sequence[Any], results: list[SearchResult]) -> dict[str, bool]:
    """Whether queries find the documents that they came from, and scores are MaxSim's."""
    errors = [
        abs((query @ document.vectors.T).max(1).sum() - hit.score)
        for query, result in islice(zip(queries, results, strict=False), _CHECKED_QUERIES)
        for hit, document in zip(result.hits, client.get(_ids(result), vectors=True), strict=True)
        if document and len(document.vectors) <= _ONE_PASSAGE
    ]
    found = np.mean([str(number) in _ids(result) for number, result in enumerate(results)])
    return {"ranked": bool(found >= _LEAST_FOUND), "scores": bool(max(errors) <= _TOLERANCE)}


def _steady_load(setup: Setup, client: Client) -> SteadyLoad:
    """Its searches are for the queries that find their own documents first, and must go on to."""
    texts = read_queries(setup)
    results = enumerate(client.search_batch(texts))
    sure = [n for n, result in results if _ids(result)[0] in (str(n), f"copy-{n}")]
    return SteadyLoad(
        setup.passed["serve"]["address"],
        [texts[number] for number in sure],
        lambda position, result: str(sure[position]) in _ids(result),
    )


def _is_undisturbed(load: SteadyLoad) -> bool:
    return load.figures()["failed"] == load.figures()["wrong"] == 0


def _ids(result: SearchResult) -> list[str]:
    return [hit.id for hit in result.hits]


def _timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = perf_counter()
    return call(*arguments, **options), perf_counter() - start
