"""How much of an exhaustive search's top k a search keeps, and how long it takes.

An earlier checkout runs this module too, so it uses only `Searcher.open` and `search`.
"""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from coordinator import Searcher

from ..timing import time_calls, worst_twentieth

Row = dict[str, Any]

_TIE = 1e-4  # float32 sums of the same products differ by less
_STEPS = 6  # each doubles or halves the effort, whose range is 0.01 to 100
_SWEPT_HITS = 30_000  # at one setting; a longer list steadies recall with fewer queries
_PASSES = 2


def save_exhaustive(index: Path, queries: np.ndarray, depth: int, path: Path) -> None:
    """Writes the queries as `q`, and their best `ids` and `scores`, each [queries, depth]."""
    search = partial(_open(str(index)).search, k=depth, exhaustive=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = [result.hits for result in pool.map(search, queries)]
    ids = [[hit.id for hit in hits] for hits in found]
    np.savez(path, q=queries, ids=ids, scores=[[hit.score for hit in hits] for hits in found])


def shares_kept(found: list[list[float]], best: np.ndarray, k: int) -> np.ndarray:
    """For each query's scores. A hit that ties with the true k-th can stand in for that one."""
    shares = []
    for scores, top in zip(found, best[:, :k], strict=False):
        is_tied = top <= top[-1] + _TIE
        above = np.sum(np.array(scores) > top[-1] + _TIE)
        tied = np.sum(np.array(scores) >= top[-1] - _TIE) - above
        shares.append((above + min(tied, is_tied.sum())) / len(top))
    return np.array(shares)


def at_defaults(cases: list[Row]) -> list[Row]:
    """A case has an index, a file of `save_exhaustive`, k, and a label for its row."""
    return [case["label"] | _measure(case, {}, None, 1) for case in cases]


def by_effort(cases: list[Row]) -> list[Row]:
    """The defaults and, for a case that has a share to `match`, efforts on both sides of it."""
    return [row for case in cases for row in _sweep(case)]


def _sweep(case: Row) -> Iterator[Row]:
    def at(effort: float) -> Row:
        settings = {} if effort == 1 else {"effort": effort}
        row = _measure(case, settings, _SWEPT_HITS // case["k"], _PASSES if "match" in case else 1)
        return case["label"] | {"settings": settings} | row

    yield (row := at(1))
    if "match" not in case:
        return
    falls_short = row["kept"] < case["match"]
    effort, step = 1.0, 2 if falls_short else 0.5
    for _ in range(_STEPS):
        effort *= step
        yield (row := at(effort))
        if (row["kept"] < case["match"]) != falls_short:
            yield at(effort / step**0.5)
            return


def _measure(case: Row, settings: Row, count: int | None, passes: int) -> Row:
    """Each time is the lowest of the passes over the first `count` queries."""
    exhaustive, k = np.load(case["exhaustive"]), case["k"]
    queries, search = exhaustive["q"][:count], partial(_open(case["index"]).search, k=k, **settings)

    def scores(query: np.ndarray) -> list[float]:
        return [hit.score for hit in search(query).hits]

    timings = []
    for _ in range(passes):
        start = time.thread_time()
        found, timing = time_calls(scores, queries)
        timings.append(timing | {"cpu_ms": 1000 * (time.thread_time() - start) / len(queries)})
    shares = shares_kept(found, exhaustive["scores"], k)
    times = {name: min(each[name] for each in timings) for name in ("p50_ms", "mean_ms", "cpu_ms")}
    kept = {"kept": float(shares.mean()), "worst_twentieth": worst_twentieth(shares)}
    return {"k": k, "queries": len(queries), **kept, **times}


@cache
def _open(index: str) -> Searcher:
    return Searcher.open(index, shards=1)
