"""Times the CUDA back end on a synthetic shard, beside plain torch and the bandwidth floor.

Needs only torch, triton, numpy and numba, and a checkout. Prints JSON, and exits with status 1 if
a search differs from the NumPy reference. With TRITON_INTERPRET=1 it runs on a CPU, which checks
the script and the scores; those times mean nothing.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from latefleet.api.errors import LatefleetError
from latefleet.api.results import RetrievalTrace
from latefleet.api.settings import SearchSettings
from latefleet.api.traces import trace_of
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.simd.dots import ROW_SCALE
from shard_worker import reference
from shard_worker.cascade import TopDocs
from shard_worker.cuda.backend import MAX_BATCH, CudaBackend
from shard_worker.cuda.device import Device, Gpu, Interpreter
from shard_worker.cuda.queries import LANES, prepare, rotate
from shard_worker.cuda.rescore import max_sim
from shard_worker.cuda.search import prune_depths
from shard_worker.cuda.tables import LOAD_VECTORS, StoredVectors, Tables, make_tables
from shard_worker.plan import Plan, Size, make_plan

Item = TypeVar("Item")
DIM, NBITS, K = 128, 2, 10
VECTOR_BYTES = 4 + 2 + DIM * NBITS // 8  # a code, two weights, a residual
TOLERANCE = 0.001
SECONDS_A_MEASURE = 25  # caps each measurement, so a slow GPU gives fewer samples, not a long run
TOPIC_CELLS = 256
WORKSPACE = 2**31
PLAID_NCELLS, PLAID_THRESHOLD, PLAID_NDOCS = 1, 0.5, 256  # its settings for ten results


class Synthetic(NamedTuple):
    codebook: Codebook
    offsets: np.ndarray
    tables: Tables

    def plan(self, **settings: Any) -> Plan:
        size = Size(len(self.offsets) - 1, int(self.offsets[-1]), self.codebook.ncentroids, 1)
        return make_plan(SearchSettings(K, **settings), size)

    def document(self, ordinal: int) -> Compressed:
        vector_rows = slice(*self.offsets[ordinal : ordinal + 2].tolist())
        return Compressed(*(column[vector_rows].cpu().numpy() for column in self.tables.stored))

    def queries(self, count: int, length: int = LANES) -> list[np.ndarray]:
        """Each is noisy copies of one document's vectors."""
        random, queries = np.random.default_rng(1), []
        for ordinal in random.integers(len(self.offsets) - 1, size=count):
            vectors = random.choice(self.codebook.decompress(self.document(ordinal)), length)
            queries.append(unit(vectors + random.normal(0, 0.5 / DIM**0.5, vectors.shape)))
        return queries

    def error(self, query: np.ndarray, ordinals: list[int], scores: list[float]) -> float:
        """The furthest that these scores are from the reference."""
        expected = [
            reference.rescore(self.codebook, query, stored, np.array([0, len(stored.codes)]))[0]
            for stored in map(self.document, ordinals)
        ]
        return float(np.nan_to_num(np.abs(np.subtract(scores, expected)), nan=np.inf).max())


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make_shard(vectors: int, tokens: int, most_centroids: int, device: Device) -> Synthetic:
    """Even documents have exactly `tokens` vectors, and odd ones that many on average."""
    random, where = np.random.default_rng(0), device.where
    torch.manual_seed(0)
    lengths = random.integers(1, 2 * tokens, max(K, vectors // tokens))
    lengths[::2] = tokens
    offsets = np.cumsum([0, *lengths])
    vectors = int(offsets[-1])
    ncentroids = max(1, min(int(16 * vectors**0.5), vectors // 4, most_centroids))
    directions = unit(random.standard_normal((ncentroids, DIM), np.float32))
    centroids = np.rint(directions * ROW_SCALE).astype(np.int8)
    codebook = Codebook(
        centroids=centroids,
        group_centres=centroids[:1],
        group_offsets=np.array([0, ncentroids]),
        rotation=np.linalg.qr(random.standard_normal((DIM, DIM)))[0].astype(np.float32),
        levels=np.linspace(-1.5, 1.5, 2**NBITS, dtype=np.float32),
        weights=np.linspace([0.8, 0.03], [0.95, 0.05], 256, axis=1, dtype=np.float32),
    )
    stored = StoredVectors(
        torch.empty(vectors, dtype=torch.int32, device=where),
        torch.empty((vectors, 2), dtype=torch.uint8, device=where),
        torch.empty((vectors, codebook.residual_bytes), dtype=torch.uint8, device=where),
    )
    ends = torch.tensor(offsets[1:], device=where)
    topics = torch.randint(ncentroids, ends.shape, device=where)
    for start in range(0, vectors, LOAD_VECTORS):
        vector_rows = slice(start, min(start + LOAD_VECTORS, vectors))
        owners = torch.bucketize(
            torch.arange(start, vector_rows.stop, device=where), ends, right=True
        )
        # Half of a document's cells come from its topic, and half from a skewed global draw.
        coin, draw = torch.rand((2, len(owners)), device=where)
        topical = topics[owners] + (draw * TOPIC_CELLS).long()
        common = (draw * draw * ncentroids).long()
        stored.codes[vector_rows] = torch.where(coin < 0.5, topical, common) % ncentroids
        stored.weights[vector_rows].random_(256)
        stored.residuals[vector_rows].random_(256)
    ordinals = np.arange(len(lengths), dtype=np.int32)
    return Synthetic(codebook, offsets, make_tables(codebook, offsets, ordinals, stored))


class TorchPlaid:
    """PLAID in half precision, with torch's own operations, on the same tensors."""

    def __init__(self, tables: Tables, device: Device) -> None:
        self._tables, self._device = tables, device
        self._centroids = (tables.centroids / ROW_SCALE).half()
        self._rotation, self._levels = tables.rotation.float(), tables.levels.half()
        self._weights = tables.weight_values.half()

    def rotate(self, query: np.ndarray) -> torch.Tensor:
        return (torch.from_numpy(query).to(self._device.where) @ self._rotation).half()

    def search(self, query: np.ndarray) -> tuple[list[int], dict[str, float]]:
        tables, mark = self._tables, self._device.mark
        marks = {"": mark()}
        rotated = self.rotate(query)
        scores = self._centroids @ rotated.T
        cells = scores.topk(PLAID_NCELLS, dim=0).indices.unique()
        marks["centroid_probe"] = mark()
        starts = tables.lists.offsets[cells]
        entries, _ = self._runs(starts, tables.lists.offsets[cells + 1] - starts)
        ordinals = tables.lists.documents[entries].unique().long()
        marks["gather_token_hits"] = mark()
        counts = scores.amax(1) >= PLAID_THRESHOLD
        for only, depth in ((counts, PLAID_NDOCS), (None, PLAID_NDOCS // 4)):
            rough = torch.cat([self._prune(scores, only, run) for run in ordinals.split(2**14)])
            ordinals = ordinals[rough.topk(min(depth, len(rough))).indices]
        marks["centroid_prune"] = mark()
        best = ordinals[self.rescore(rotated, ordinals).topk(min(K, len(ordinals))).indices]
        marks["rescore"] = mark()
        hits, moments = best.tolist(), list(marks.values())
        spans = map(self._device.milliseconds, moments, moments[1:])
        return hits, dict(zip(list(marks)[1:], spans, strict=False))

    def rescore(self, rotated: torch.Tensor, ordinals: torch.Tensor) -> torch.Tensor:
        vector_rows, owners = self._vector_rows(ordinals)
        codes, weights, packed = (column[vector_rows] for column in self._tables.stored)
        planes = [(packed >> shift) & (2**NBITS - 1) for shift in range(0, 8, NBITS)]
        w_c, w_r = (self._weights[at][weights[:, at, None].int()] for at in range(2))
        vectors = w_c * self._centroids[codes] + w_r * self._levels[torch.cat(planes, 1).int()]
        return self._max_sim(vectors @ rotated.T, owners, len(ordinals))

    def _prune(
        self, scores: torch.Tensor, only: torch.Tensor | None, ordinals: torch.Tensor
    ) -> torch.Tensor:
        vector_rows, owners = self._vector_rows(ordinals)
        codes = self._tables.stored.codes[vector_rows]
        if only is not None:
            kept = only[codes].nonzero()[:, 0]
            codes, owners = codes[kept], owners[kept]
        return self._max_sim(scores[codes], owners, len(ordinals))

    def _vector_rows(self, ordinals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._runs(self._tables.starts[ordinals], self._tables.lengths[ordinals].long())

    @staticmethod
    def _runs(starts: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        owners = torch.repeat_interleave(lengths)
        shifts = starts - (lengths.cumsum(0) - lengths)
        return shifts[owners] + torch.arange(len(owners), device=owners.device), owners

    @staticmethod
    def _max_sim(similarities: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
        lengths = owners.bincount(minlength=count)
        best = torch.segment_reduce(similarities, "max", lengths=lengths, unsafe=True, initial=-1)
        return best.float().sum(1)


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
    examined = min(prune_depths(shard.plan())[0], trace.candidate_docs)
    entries_a_vector = len(shard.tables.lists.documents) / shard.offsets[-1]
    return {
        "centroid_probe": shard.codebook.ncentroids * DIM,
        "gather_token_hits": trace.token_hits * entries_a_vector * 4,
        "centroid_prune": tokens * (examined * 4 + trace.pruned_docs_kept * VECTOR_BYTES),
        "select_ndocs": trace.pruned_docs_kept * 8,
        "rescore": trace.vectors_rescored * VECTOR_BYTES,
    }


def measure_queries(
    shard: Synthetic, device: Device, count: int, bandwidth: float
) -> dict[str, Any]:
    queries, backend = shard.queries(count), CudaBackend(shard.tables, device, WORKSPACE)
    plan, exhaustive = shard.plan(), shard.plan(exhaustive=True)
    found, ours_ms = timed(lambda query: backend.search([query], plan), queries)
    plain, plain_ms = timed(TorchPlaid(shard.tables, device).search, queries)
    truth = [backend.search([query], exhaustive) for query in within_limit(queries[:20])]

    def recall(rankings: list[list[int]]) -> float:
        pairs = zip(truth, rankings, strict=False)
        return float(np.mean([np.isin(best.ordinals, ranking) for best, ranking in pairs]))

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
        "recall@10": recall([each.ordinals.tolist() for each in found]),
        "torch_recall@10": recall([hits for hits, _ in plain]),
        "best_found": float(
            np.mean([b.ordinals[0] in f.ordinals for b, f in zip(truth, found, strict=False)])
        ),
        "stages": stages,
        "error": max(
            shard.error(query, each.ordinals.tolist(), each.scores.tolist())
            for query, each in checked
        ),
    }


def measure_rescore(
    shard: Synthetic, device: Device, count: int, bandwidth: float
) -> dict[str, Any]:
    """Up to 1,024 documents of one length, and others each time so that no cache holds them."""
    tables, [query] = shard.tables, shard.queries(1)
    even = torch.arange(0, len(tables.lengths), 2, dtype=torch.int32, device=device.where)
    draws = [even[torch.randperm(len(even), device=device.where)[:1024]] for _ in range(count)]
    prepared = prepare(rotate([query], 1, tables.rotation))
    ordinals, plaid = draws[0].clone(), TorchPlaid(tables, device)
    rotated = plaid.rotate(query)

    def ours() -> tuple[Any, torch.Tensor, Any]:
        return (
            device.mark(),
            max_sim(tables, prepared, ordinals[None], exact=True)[0],
            device.mark(),
        )

    def plain() -> tuple[Any, torch.Tensor, Any]:
        return device.mark(), plaid.rescore(rotated, ordinals), device.mark()

    def measure(work: Callable[[], tuple[Any, torch.Tensor, Any]]) -> tuple[float, float]:
        def run(drawn: torch.Tensor) -> tuple[float, list[float]]:
            ordinals.copy_(drawn)
            start, scores, stop = work()
            values = scores.tolist()
            return device.milliseconds(start, stop), values

        runs, _ = timed(run, draws)
        return median(ms for ms, _ in runs), shard.error(query, draws[0].tolist(), runs[0][1])

    ours()  # compiles the kernels, which cannot happen during a graph capture
    (ms, error), (plain_ms, plain_error) = measure(device.capture(ours)), measure(plain)
    vectors = int(tables.lengths[ordinals].sum())
    return {
        "documents": len(ordinals),
        "vectors": vectors,
        "ms": ms,
        "torch_ms": plain_ms,
        "floor_ms": vectors * VECTOR_BYTES / bandwidth,
        "error": error,
        "torch_error": plain_error,
    }


def measure_batches(shard: Synthetic, device: Device, count: int) -> dict[str, Any]:
    queries, plan = shard.queries(min(count, MAX_BATCH)), shard.plan()
    backend = CudaBackend(shard.tables, device, WORKSPACE)
    batches = [queries] * max(1, count // 10)
    results, ms = timed(lambda batch: backend.search(batch, plan), batches)
    checked = zip(queries[::8], results[0].split()[::8], strict=True)
    return {
        "vectors": int(shard.offsets[-1]),
        "batch": len(queries),
        "queries_a_second": len(queries) / ms * 1e3,
        "error": max(
            shard.error(query, each.ordinals.tolist(), each.scores.tolist())
            for query, each in checked
        ),
    }


def check_host_tier(shard: Synthetic, device: Device) -> dict[str, Any]:
    """What the timings leave out: pinned residuals, a mask, and a query of two blocks."""
    stored = shard.tables.stored
    pinned = device.host_bytes(*stored.residuals.shape).copy_(stored.residuals)
    tables = shard.tables._replace(stored=stored._replace(residuals=pinned))
    backend, [query] = CudaBackend(tables, device, WORKSPACE), shard.queries(1, LANES + 8)
    everything = backend.search([query], shard.plan(exhaustive=True))
    allowed = np.ones(len(tables.lengths), bool)
    allowed[everything.ordinals[1::2]] = False
    for _ in range(2):  # the second captures a graph
        found = backend.search([query], shard.plan(), allowed)
    return {
        "is_ranked": bool(found.ordinals[0] == everything.ordinals[0])
        and bool(allowed[found.ordinals].all()),
        "error": shard.error(query, found.ordinals.tolist(), found.scores.tolist()),
    }


def run(options: argparse.Namespace) -> dict[str, Any]:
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
    return report | {"matches_reference": is_ranked and max(errors) <= TOLERANCE}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=500_000_000, help="fewer if they do not fit")
    parser.add_argument("--tokens", type=int, default=780, help="of a document, on average")
    parser.add_argument("--centroids", type=int, default=2**18, help="at most")
    parser.add_argument("--queries", type=int, default=256)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every option must be at least 1")
    try:
        report = run(options)
    except LatefleetError as error:
        parser.exit(2, f"error: {error}. Without a GPU, see docs/gpu.md for a trial run\n")
    print(json.dumps(report, indent=2))
    return 0 if report["matches_reference"] else 1


if __name__ == "__main__":
    sys.exit(main())
