"""Timing and recall, taken the same way for every engine."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

_WARM_UP_CALLS = 3
_MIN_TIMED_CALLS = 5


def time_calls(
    call: Callable[[Any], Any], inputs: Sequence[Any], seconds: float = math.inf
) -> tuple[list[Any], dict[str, float]]:
    """Warm up, then call on the inputs in order for about `seconds`: the results and latency."""
    deadline = time.perf_counter() + seconds / 4
    for value in inputs[-_WARM_UP_CALLS:]:
        call(value)
        if time.perf_counter() > deadline:
            break
    results, elapsed = [], []
    deadline = time.perf_counter() + seconds
    for value in inputs:
        start = time.perf_counter()
        result = call(value)
        stop = time.perf_counter()
        results.append(result)
        elapsed.append(stop - start)
        if stop > deadline and len(results) >= _MIN_TIMED_CALLS:
            break
    return results, latency(elapsed)


def latency(seconds: Sequence[float]) -> dict[str, float]:
    p50, p95 = np.percentile(seconds, [50, 95]) * 1000
    mean = np.mean(seconds) * 1000
    return {"p50_ms": p50, "p95_ms": p95, "mean_ms": mean, "timed_queries": len(seconds)}


def recall(found: Iterable[Iterable[Any]], truth: Iterable[Sequence[Any]], k: int) -> float:
    """The mean share of each query's true top k that was found, over the queries answered."""
    pairs = zip(found, truth, strict=False)
    return float(np.mean([len(set(hits) & set(best[:k])) / len(best[:k]) for hits, best in pairs]))


def worst_twentieth(shares: np.ndarray) -> float:
    return float(np.sort(shares)[: math.ceil(len(shares) / 20)].mean())


def load_queries(path: str) -> np.ndarray:
    """[queries, tokens, dim], shuffled, so that the first few are a fair sample."""
    return _shuffled(np.load(path)["q"])


def load_truth(path: str, ids: Sequence[str] | None = None) -> list[list[Any]]:
    """In the order of `load_queries`: positions, or ids where those are given."""
    positions = _shuffled(np.load(path)["positions"]).tolist()
    return [[ids[position] for position in row] for row in positions] if ids else positions


def _shuffled(rows: np.ndarray) -> np.ndarray:
    return rows[np.random.default_rng(0).permutation(len(rows))]
