"""Measures a search's quality and latency on a set of queries."""

import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean
from time import perf_counter

import numpy as np

from latefleet.corpus.queries import read_queries
from latefleet.errors import InvalidArgument
from latefleet.requests import Query
from latefleet.results import SearchResult

DEPTH = 10
Run = dict[str, dict[str, float]]  # query id to document id to score, best first
Qrels = Mapping[str, Mapping[str, int]]


def load_queries(path: Path) -> Mapping[str, Query]:
    """Texts, or from an .npz the vectors `q` [queries, tokens, dim] named by `ids`."""
    if path.suffix != ".npz":
        return read_queries(path)
    try:
        with np.load(path) as arrays:
            ids, vectors = arrays["ids"], arrays["q"]
        queries = dict(zip(map(str, ids), vectors, strict=True))
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InvalidArgument(
            f"cannot read query vectors from {path}: {error}. It must hold the arrays "
            "`ids` [queries] and `q` [queries, tokens, dim]"
        ) from None
    if not queries or len(queries) != len(ids):
        raise InvalidArgument(f"{path} must hold at least one query, and no id twice")
    return queries


def judged_queries(queries: Mapping[str, Query], qrels: Qrels) -> dict[str, Query]:
    judged = {name: query for name, query in queries.items() if name in qrels}
    if not judged:
        raise InvalidArgument(
            f"no query has judgments: query ids look like {next(iter(queries))!r}, and judged "
            f"ones like {next(iter(qrels))!r}; check that the two files belong together"
        )
    return judged


def run_queries(
    search: Callable[[Query], SearchResult], queries: Iterable[tuple[str, Query]]
) -> tuple[Run, list[float]]:
    """Searches one query at a time. Returns the hits, and each one's latency in milliseconds."""
    run: Run = {}
    latencies = []
    for name, query in queries:
        try:
            if not run:
                search(query)  # loads the model and the kernels
            start = perf_counter()
            result = search(query)
        except InvalidArgument as error:
            raise InvalidArgument(f"query {name!r}: {error}") from None
        latencies.append((perf_counter() - start) * 1e3)
        run[name] = {hit.id: hit.score for hit in result.hits}
    return run, latencies


def recall(run: Run, truth: Run) -> float:
    """The mean share of each query's true top 10 that its top 10 holds."""
    shares = []
    for name, best in truth.items():
        wanted, found = set(list(best)[:DEPTH]), set(list(run[name])[:DEPTH])
        shares.append(len(wanted & found) / len(wanted) if wanted else 1.0)
    return fmean(shares)


def relevance(run: Run, qrels: Qrels) -> dict[str, float]:
    import ir_measures

    # ir_measures would order tied scores its own way, so it is given ranks.
    ranks = {
        name: {document: -float(rank) for rank, document in enumerate(hits)}
        for name, hits in run.items()
    }
    measures = [ir_measures.nDCG @ DEPTH, ir_measures.RR @ DEPTH]
    values = ir_measures.calc_aggregate(measures, {name: qrels[name] for name in run}, ranks)
    return {str(measure): float(values[measure]) for measure in measures}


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
