"""Measures a search's quality and latency on a set of queries."""

import zipfile
from collections.abc import Callable, Iterable, Mapping
from math import log2
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cluster.runtime.progress import Progress
from coordinator.diagnostics.measures import share_kept
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import Query
from latefleet.api.results import SearchResult
from latefleet.api.settings import MAX_K
from latefleet.corpus.queries import read_queries

if TYPE_CHECKING:
    from coordinator import Searcher
    from latefleet.client.clients import Client

DEPTH = 10
_IDS_AT_ONCE = 32  # small, because `get` also returns each document's text
Engine: TypeAlias = "Client | Searcher"
Queries = Mapping[str, Query]  # by id
Run = dict[str, dict[str, float]]  # query id to document id to score, best first
Qrels = Mapping[str, Mapping[str, int]]
Outcome = TypeVar("Outcome")


class Searched(NamedTuple):
    hits: Run
    p50_ms: float
    p95_ms: float
    bytes_read: float  # the mean


def load_queries(path: Path) -> Queries:
    """Texts, or from an .npz the vectors `q` [queries, tokens, dim] named by `ids`."""
    if path.suffix != ".npz":
        return read_queries(path)
    try:
        with np.load(path) as arrays:
            ids, vectors = arrays["ids"], arrays["q"]
        queries = dict(zip(map(str, ids.astype(str)), vectors, strict=True))
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InvalidArgument(
            f"cannot read query vectors from {path}: {error}. It must hold the arrays "
            "`ids` [queries] and `q` [queries, tokens, dim]"
        ) from None
    if not queries or len(queries) != len(ids):
        raise InvalidArgument(f"{path} must hold at least one query, and no id twice")
    return queries


def judged_queries(queries: Queries, qrels: Qrels) -> dict[str, Query]:
    judged = {name: query for name, query in queries.items() if name in qrels}
    if not judged:
        raise InvalidArgument(
            f"no query has judgments: query ids look like {next(iter(queries))!r}, and judged "
            f"ones like {next(iter(qrels))!r}; check that the two files belong together"
        )
    return judged


def absent_documents(engine: Engine, qrels: Qrels) -> set[str]:
    """The ids that are judged relevant but are not in the index."""
    names = sorted({name for grades in qrels.values() for name in grades if grades[name] > 0})
    absent: set[str] = set()
    for start in range(0, len(names), _IDS_AT_ONCE):
        part = names[start : start + _IDS_AT_ONCE]
        found = zip(part, engine.get(part), strict=True)
        absent |= {name for name, document in found if document is None}
    if names and len(absent) == len(names):
        raise InvalidArgument(
            f"the index has none of the documents that are judged relevant, such as {names[0]!r}; "
            "check that it and --qrels belong together"
        )
    return absent


def attainable(qrels: Qrels, absent: set[str]) -> Qrels:
    """The judgments without absent documents, and without queries left with nothing to find."""
    kept = {query: {n: g for n, g in qrels[query].items() if n not in absent} for query in qrels}
    return {query: grades for query, grades in kept.items() if max(grades.values(), default=0) > 0}


def is_own(query: str, document: str, grades: Mapping[str, int]) -> bool:
    """Whether a hit is the query itself, which BEIR does not count. A corpus may hold the queries.

    If the hit is judged relevant, the equal ids are a coincidence and it does count.
    """
    return document == query and grades.get(document, 0) <= 0


def without_own(
    search: Callable[..., SearchResult], queries: Queries, run: Run, qrels: Qrels
) -> Run:
    """Searches again for each query that found itself, to replace that hit with the next."""
    ranked = dict(run)
    for name, hits in run.items():
        if any(is_own(name, document, qrels[name]) for document in hits):
            deeper = search(queries[name], k=min(len(hits) + 1, MAX_K)).hits
            ranked[name] = dict([(h.id, h.score) for h in deeper if h.id != name][: len(hits)])
    return ranked


def distinct(queries: Queries) -> dict[str, Query]:
    """Drops repeated queries, which add no evidence and could leak into the held-out set."""
    first: dict[str | bytes, str] = {}
    for name, query in queries.items():
        first.setdefault(query if isinstance(query, str) else np.asarray(query).tobytes(), name)
    return {name: queries[name] for name in first.values()}


def for_each(queries: Queries, work: Callable[[Query], Outcome], label: str) -> dict[str, Outcome]:
    """Runs `work` on each query in turn, shows progress, and names the query in any error."""
    outcomes = {}
    with Progress().stage(label, "queries", len(queries)) as advance:
        for name, query in queries.items():
            try:
                outcomes[name] = work(query)
            except InvalidArgument as error:
                raise InvalidArgument(f"query {name!r}: {error}") from None
            advance()
    return outcomes


def encode(engine: Engine, queries: Queries, query_maxlen: int | None = None) -> Queries:
    """Encodes text queries once, for callers that search them many times."""
    if not isinstance(next(iter(queries.values())), str):
        return queries

    def vectors(text: Query) -> Query:
        try:
            return engine.encode([str(text)], query_maxlen=query_maxlen)[0]
        except InvalidArgument:  # text with no known token is kept; `search` raises other faults
            engine.search(text, 1, query_maxlen=query_maxlen)
            return text

    return for_each(queries, vectors, "Encoding")


def search_all(search: Callable[[Query], SearchResult], queries: Queries, label: str) -> Searched:
    latencies: list[float] = []
    bytes_read = []

    def timed(query: Query) -> dict[str, float]:
        if not latencies:
            search(query)  # loads the model and the kernels
        start = perf_counter()
        result = search(query)
        latencies.append((perf_counter() - start) * 1e3)
        bytes_read.append(result.trace.bytes_read)
        return {hit.id: hit.score for hit in result.hits}

    hits = for_each(queries, timed, label)
    p50, p95 = np.percentile(latencies, [50, 95]).tolist()
    return Searched(hits, p50, p95, fmean(bytes_read))


def recall(run: Run, truth: Run) -> float:
    """The mean share of each query's true top 10 that its top 10 holds."""
    return fmean(share_kept(list(run[n])[:DEPTH], list(best)[:DEPTH]) for n, best in truth.items())


def relevance(run: Run, qrels: Qrels) -> dict[str, float]:
    """The means of nDCG and reciprocal rank as trec_eval defines them, in the order of the hits."""
    ndcgs, reciprocals = [], []
    for name, hits in run.items():
        grades = [qrels[name].get(document, 0) for document in list(hits)[:DEPTH]]
        ideal = _discounted_gain(sorted(qrels[name].values(), reverse=True)[:DEPTH])
        ndcgs.append(_discounted_gain(grades) / ideal if ideal else 0.0)
        reciprocals.append(next((1 / rank for rank, g in enumerate(grades, 1) if g > 0), 0.0))
    return {f"nDCG@{DEPTH}": fmean(ndcgs), f"RR@{DEPTH}": fmean(reciprocals)}


def _discounted_gain(grades: Iterable[int]) -> float:
    return sum(max(0, grade) / log2(rank + 1) for rank, grade in enumerate(grades, 1))


def trec_lines(run: Run) -> Iterable[str]:
    for name, hits in run.items():
        for rank, (document, score) in enumerate(hits.items(), 1):
            line = f"{name} Q0 {document} {rank} {score:.9g} latefleet\n"
            if len(line.split()) != 6:
                raise InvalidArgument(
                    f"a TREC run cannot hold white space in an id, as in query {name!r} or "
                    f"document {document!r}; leave out --run"
                )
            yield line
