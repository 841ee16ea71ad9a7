"""Times the CUDA back end on a synthetic shard, beside plain torch and the bandwidth floor."""

from collections.abc import Callable, Iterable, Iterator
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch
import triton

from latefleet.api.results import RetrievalTrace
from latefleet.api.traces import trace_of
from latefleet.index.derived import bitsets
from shard_worker.cascade import TopDocs
from shard_worker.cuda.backend import MAX_BATCH
from shard_worker.cuda.device import Device, Gpu, Interpreter
from shard_worker.cuda.kernels.queries import LANES, prepare
from shard_worker.cuda.kernels.ranking import LAST, Ranked, unpack
from shard_worker.cuda.kernels.rescore import max_sim

from .parts import Setup
from .synthetic import DIM, NBITS, WORKSPACE, Synthetic, make_shard
from .torch_plaid import TorchPlaid

Item = TypeVar("Item")
VECTOR_BYTES = 4 + 2 + DIM * NBITS // 8  # a code, two weights, a residual
TOLERANCE = 0.001
SECONDS_A_MEASURE = 25  # caps each measurement, so a slow GPU gives fewer samples, not a long run


def within_limit(items: Iterable[Item]) -> Iterator[Item]:
    started = perf_counter()
    for item in items:
        yield item
        if perf_counter() - started > SECONDS_A_MEASURE:
            return


def timed(call: Callable[[Any], Any], items: list[Any]) -> tuple[list[Any], float]:
    """The results, and the median milliseconds. `call` must wait for the device."""
    for _ in range(2):  # the first compiles, and the second captures a graph
        call(items[0])
    results, times = [], []
    for item in within_limit(items):
        started = perf_counter()
        results.append(call(item))
        times.append((perf_counter() - started) * 1e3)
    return results, median(times)


def bytes_a_millisecond(device: Device, size: int) -> float:
    """Of a plain copy, reads and writes together."""
    source, target = torch.zeros((2, size), dtype=torch.uint8, device=device.where)

    def copy(_: int) -> float:
        start = device.mark()
        target.copy_(source)
        stop = device.mark()
        target[0].item()
        return device.milliseconds(start, stop)

    return 2 * size / min(timed(copy, list(range(10)))[0])


def trace_in(found: TopDocs) -> RetrievalTrace:
    return trace_of(found.traces[0].tolist())


def least_bytes(shard: Synthetic, found: TopDocs) -> dict[str, float]:
    """What each stage must read, its own tables and working memory aside."""
    trace, tokens = trace_in(found), shard.offsets[-1] / (len(shard.offsets) - 1)
    entries_a_vector = len(shard.tables.lists.documents) / shard.offsets[-1]
    return {
        "centroid_probe": shard.codebook.ncentroids * DIM,
        "gather_token_hits": trace.token_hits * entries_a_vector * 4,
        "centroid_prune": tokens * trace.pruned_docs_kept * VECTOR_BYTES,
        "select_ndocs": trace.pruned_docs_kept * 8,
        "rescore": trace.vectors_rescored * VECTOR_BYTES,
    }


def measure_queries(
    shard: Synthetic, device: Device, count: int, bandwidth: float
) -> dict[str, Any]:
    queries, backend = shard.queries(count), shard.backend(device)
    plan, exhaustive = shard.plan(), shard.plan(exhaustive=True)
    found, ours_ms = timed(lambda query: backend.search([query], plan), queries)
    plain, plain_ms = timed(TorchPlaid(shard.tables, device).search, queries)
    truth = [backend.search([query], exhaustive) for query in within_limit(queries[:20])]

    def recall(rankings: list[list[int]]) -> float:
        pairs = zip(truth, rankings, strict=False)
        return float(np.mean([np.isin(best.rows, ranking) for best, ranking in pairs]))

    stages = {
        stage: {
            "ms": median(trace_in(each).stages[stage] for each in found),
            "torch_ms": median(times.get(stage, 0.0) for _, times in plain),
            "floor_ms": median(least_bytes(shard, each)[stage] for each in found) / bandwidth,
        }
        for stage in trace_in(found[0]).stages
    }
    checked = [*zip(queries[:20], found, strict=False), *zip(queries, truth, strict=False)]
    return {
        "queries": len(found),
        "ms": ours_ms,
        "torch_ms": plain_ms,
        "speedup": plain_ms / ours_ms,
        "recall@10": recall([each.rows.tolist() for each in found]),
        "torch_recall@10": recall([hits for hits, _ in plain]),
        "best_found": float(
            np.mean([b.rows[0] in f.rows for b, f in zip(truth, found, strict=False)])
        ),
        "stages": stages,
        "error": max(
            shard.error(query, each.rows.tolist(), each.scores.tolist()) for query, each in checked
        ),
    }


def measure_rescore(
    shard: Synthetic, device: Device, count: int, bandwidth: float
) -> dict[str, Any]:
    """Up to 1,024 documents of one length, and others each time so that no cache holds them."""
    tables, [query] = shard.tables, shard.queries(1)
    even = torch.arange(0, len(tables.lengths), 2, dtype=torch.int32, device=device.where)
    draws = [even[torch.randperm(len(even), device=device.where)[:1024]] for _ in range(count)]
    vectors, length = torch.tensor(query, device=device.where), even.new_full((1,), LANES).long()
    prepared = prepare(vectors, length * 0, length, 1, tables.rotation)
    ordinals, plaid = draws[0].clone(), TorchPlaid(tables, device)
    rotated = plaid.rotate(query)

    def ours() -> tuple[Any, torch.Tensor, Any]:
        ranked = Ranked(ordinals[None].long() ^ LAST.value, torch.full_like(length, len(ordinals)))
        start = device.mark()
        max_sim(tables, prepared, ranked)
        return start, ranked.keys[0], device.mark()

    def plain() -> tuple[Any, torch.Tensor, Any]:
        return device.mark(), plaid.rescore(rotated, ordinals), device.mark()

    def measure(work: Callable[[], tuple[Any, torch.Tensor, Any]]) -> tuple[float, float]:
        def run(drawn: torch.Tensor) -> tuple[float, list[float]]:
            ordinals.copy_(drawn)
            start, scores, stop = work()
            values = scores.cpu().numpy()
            values = unpack(values)[1] if values.dtype == np.int64 else values
            return device.milliseconds(start, stop), values.tolist()

        runs, _ = timed(run, draws)
        return median(ms for ms, _ in runs), shard.error(query, draws[0].tolist(), runs[0][1])

    ours()  # compiles the kernels, which cannot happen during a graph capture
    (ms, error), (plain_ms, plain_error) = measure(device.capture(ours)), measure(plain)
    scored = int(tables.lengths[ordinals].sum())
    return {
        "documents": len(ordinals),
        "vectors": scored,
        "ms": ms,
        "torch_ms": plain_ms,
        "floor_ms": scored * VECTOR_BYTES / bandwidth,
        "error": error,
        "torch_error": plain_error,
    }


def measure_batches(shard: Synthetic, device: Device, count: int) -> dict[str, Any]:
    queries, plan = shard.queries(min(count, MAX_BATCH)), shard.plan()
    backend = shard.backend(device)
    batches = [queries] * max(1, count // 10)
    results, ms = timed(lambda batch: backend.search(batch, plan), batches)
    checked = zip(queries[::8], results[0].split()[::8], strict=True)
    return {
        "vectors": int(shard.offsets[-1]),
        "batch": len(queries),
        "queries_a_second": len(queries) / ms * 1e3,
        "error": max(
            shard.error(query, each.rows.tolist(), each.scores.tolist()) for query, each in checked
        ),
    }


def check_host_tier(shard: Synthetic, device: Device) -> dict[str, Any]:
    """What the timings leave out: pinned residuals, a mask, and a query of two blocks."""
    stored = shard.tables.stored
    pinned = device.host_bytes(*stored.residuals.shape).copy_(stored.residuals)
    tables = shard.tables._replace(stored=stored._replace(residuals=pinned))
    backend, [query] = shard._replace(tables=tables).backend(device), shard.queries(1, LANES + 8)
    everything = backend.search([query], shard.plan(exhaustive=True))
    allowed = np.ones(len(tables.lengths), bool)
    allowed[everything.rows[1::2]] = False
    for _ in range(2):  # the second captures a graph
        found = backend.search([query], shard.plan(), bitsets.of_mask(allowed))
    return {
        "is_ranked": bool(found.rows[0] == everything.rows[0]) and bool(allowed[found.rows].all()),
        "error": shard.error(query, found.rows.tolist(), found.scores.tolist()),
    }


def measure(options: Setup) -> dict[str, Any]:
    is_interpreted = triton.knobs.runtime.interpret
    device: Device = Interpreter() if is_interpreted else Gpu()
    device.enter()
    fitting = (device.free_bytes() - 3 * WORKSPACE) // (VECTOR_BYTES + 4)  # and a list entry
    vectors = max(1, min(options.vectors, fitting))
    bandwidth = bytes_a_millisecond(device, min(2**30, vectors * VECTOR_BYTES))
    shard = make_shard(vectors, options.tokens, options.centroids, device)
    report: dict[str, Any] = {
        "device": "interpreter" if is_interpreted else torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "data": "synthetic",
        "documents": len(shard.offsets) - 1,
        "vectors": int(shard.offsets[-1]),
        "centroids": shard.codebook.ncentroids,
        "copy_gb_a_second": bandwidth / 1e6,
        "rescore": measure_rescore(shard, device, options.queries, bandwidth),
        "query": measure_queries(shard, device, options.queries, bandwidth),
    }
    del shard
    # As large as SciFact.
    small = make_shard(min(vectors, 1_220_000), min(options.tokens, 236), options.centroids, device)
    report["batches"] = measure_batches(small, device, options.queries)
    report["host_tier"] = check_host_tier(small, device)
    errors = [report[name]["error"] for name in ("rescore", "query", "batches", "host_tier")]
    # A query is a noisy copy of one document, so a working cascade finds that one.
    is_ranked = report["query"]["best_found"] >= 0.9 and report["host_tier"]["is_ranked"]
    return report | {"checks": {"ranked": is_ranked, "scores": max(errors) <= TOLERANCE}}
