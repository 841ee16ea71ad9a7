"""What grows with the number of documents: opening, private memory, filters, scans and writes."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from bench.timing import latency, time_calls
from bench.usage import private_bytes

from coordinator import Searcher
from latefleet.index.reader import Index

from . import corpora
from .corpora import ShortDocuments, build_once

_UPSERTS = 200
_IN_VALUES = 1_000
_MOST_SCANNED = 1_000_000
Figures = dict[str, Any]


def run(folder: Path, real: Path, queries: np.ndarray, documents: int) -> Iterator[Figures]:
    index = folder / f"documents-{documents}"
    yield build_once(ShortDocuments(real, documents), index)
    _warm(index, queries[0], documents)
    yield from _searches(index, queries, documents)
    yield from _listing(index)
    with TemporaryDirectory(dir=folder) as scratch:  # writes go to a copy, made of links
        copy = shutil.copytree(index, Path(scratch, "index"), copy_function=os.link)
        yield from _writes(copy, queries)


def _filters(documents: int, seed: int) -> dict[str, Callable[[], dict[str, Any]]]:
    """Each call makes a new filter, so that no search finds its matches in a cache."""
    random = np.random.default_rng(seed)

    def period(share: float) -> dict[str, Any]:
        length = int(corpora.SECONDS * share)
        start = int(random.integers(corpora.SECONDS - length))
        return {"time": {"gte": corpora.timestamp(start), "lt": corpora.timestamp(start + length)}}

    def listed(field: str, name: Callable[[int], str], count: int) -> dict[str, Any]:
        return {field: {"in": list(map(name, random.integers(1, count, _IN_VALUES).tolist()))}}

    return {
        "tenant": lambda: {"tenant": corpora.tenant(int(random.integers(1, corpora.TENANTS)))},
        "tag": lambda: {"tags": corpora.tag(int(random.integers(corpora.TAGS)))},
        "time range of 0.1%": partial(period, 0.001),
        "time range of 10%": partial(period, 0.1),
        "in 1,000 URLs": partial(listed, "url", corpora.url, documents),
        "in 1,000 tenants": partial(listed, "tenant", corpora.tenant, corpora.TENANTS),
    }


def _warm(index: Path, query: np.ndarray, documents: int) -> None:
    """Verifies the files and loads the kernels. Nothing of this searcher is kept."""
    with Searcher.open(index) as searcher:
        searcher.search(query)
        for make in _filters(documents, 0).values():
            searcher.search(query, filter=make())


def _searches(index: Path, queries: np.ndarray, documents: int) -> Iterator[Figures]:
    before, filters = private_bytes(), _filters(documents, 1)
    with _peak_private() as peak:
        searcher, open_ms = _timed(partial(Searcher.open, index))
        searcher.search(queries[0])
        first = {
            name: _timed(partial(searcher.search, queries[0], filter=make()))[1]
            for name, make in filters.items()
        }
    yield {"open_ms": open_ms, "first_filtered_ms": first}
    yield {
        "private_bytes_a_document": (private_bytes() - before) / documents,
        "at_its_peak": (peak() - before) / documents,
    }
    for query in queries:  # brings the index into the page cache
        searcher.search(query)
    plain = time_calls(searcher.search, list(queries))[1]["p50_ms"]
    yield {"unfiltered_p50_ms": plain}
    for name, make in filters.items():
        calls = [partial(searcher.search, query, filter=make()) for query in queries]
        p50 = latency([_timed(call)[1] / 1000 for call in calls])["p50_ms"]
        yield {"filter": name, "p50_ms": p50, "times_unfiltered": p50 / plain}
    yield {"private_bytes_a_document_after_all_filters": (private_bytes() - before) / documents}


def _listing(index: Path) -> Iterator[Figures]:
    with Searcher.open(index) as searcher:
        tenants = [{"tenant": corpora.tenant(number)} for number in range(50)]
        counts = [_timed(partial(searcher.count, each))[1] for each in tenants]
        yield {"count_p50_ms": float(np.median(counts)), "count_of_the_large_tenant_ms": counts[0]}
        scanned, ms = _timed(lambda: sum(1 for _ in islice(searcher.scan(), _MOST_SCANNED)))
        yield {"scanned": scanned, "scanned_a_second": 1000 * scanned / ms}


def _writes(index: Path, queries: np.ndarray) -> Iterator[Figures]:
    stored = Index.open(index)
    ids = stored.segment(stored.manifest.segments[0].name).ids(0, min(_UPSERTS, stored.documents))
    with Searcher.open(index) as searcher:

        def upsert(number: int) -> None:
            """Every second one replaces a document."""
            id_ = ids[number] if number % 2 else corpora.url(stored.documents + number)
            vectors = queries[number % len(queries)][:12].astype(np.float32)
            searcher.upsert([{"id": id_, "vectors": vectors, "metadata": {"tenant": "new"}}])

        yield {"upsert": time_calls(upsert, range(len(ids)))[1]}
        before = searcher.count()
        _, ms = _timed(partial(searcher.delete, filter={"tenant": corpora.tenant(0)}))
        yield {"tenant_deleted": before - searcher.count(), "ms": ms}


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), (time.perf_counter() - start) * 1000


@contextmanager
def _peak_private() -> Iterator[Callable[[], int]]:
    """Samples this process's private memory every millisecond."""
    samples, stopped = [], threading.Event()

    def sample() -> None:
        while not stopped.wait(0.001):
            _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
            samples.append((resident - shared) * os.sysconf("SC_PAGE_SIZE"))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield lambda: max(samples)
    finally:
        stopped.set()
        thread.join()
