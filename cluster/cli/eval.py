"""`latefleet eval`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cluster.cli import options
from cluster.cli.terminal import print_json, print_note, print_table
from cluster.target import open_target
from latefleet.errors import InvalidArgument
from latefleet.settings import SearchSettings

_PAPER_QUERY_TOKENS = 32


def evaluate(
    target: options.Target,
    queries: Annotated[Path, Option(help="Query texts, or query vectors in an .npz.")],
    qrels: Annotated[
        Path | None, Option(help="Relevance judgments. Only judged queries are searched.")
    ] = None,
    run: Annotated[Path | None, Option(help="Write the hits here, as a TREC run.")] = None,
    truncate_queries: Annotated[
        bool, Option("--truncate-queries", help="Cut queries at 32 tokens, as the papers do.")
    ] = False,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="With --qrels, measure recall against exhaustive too.")
    ] = False,
    k: Annotated[int, Option("-k", "--k", min=10, help="Hits for each query.")] = 10,
    ncells: options.Ncells = None,
    centroid_threshold: options.CentroidThreshold = None,
    ndocs: options.Ndocs = None,
    max_vectors: options.MaxVectors = None,
    effort: options.Effort = 1.0,
    model: options.Model = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    json: options.Json = False,
) -> None:
    """Measure recall against exhaustive search, relevance and latency."""
    import numpy as np

    from cluster import evaluation
    from latefleet.corpus.queries import read_qrels

    settings = SearchSettings(k, ncells, centroid_threshold, ndocs, max_vectors, effort)
    asked = evaluation.load_queries(queries)
    judgments = read_qrels(qrels) if qrels else None
    if judgments:
        asked = evaluation.judged_queries(asked, judgments)
        if missing := len(judgments) - len(asked):
            print_note(f"{missing:,} judged queries are not in {queries}, and are left out")
    if run:
        _check_writable(run, inputs=[queries, qrels])

    query_maxlen = _PAPER_QUERY_TOKENS if truncate_queries else None
    credentials = options.credentials(token_file, tls_ca, tls_cert, tls_key)
    search = partial(open_target(target, credentials, model).search, query_maxlen=query_maxlen)
    found, latencies = evaluation.run_queries(
        partial(search, **asdict(settings)), _progress(asked, "searching")
    )

    report: dict[str, Any] = {"queries": len(asked)}
    report |= dict.fromkeys(["recall_vs_exhaustive@10", "nDCG@10", "RR@10"])
    if exhaustive or not judgments:
        truth, _ = evaluation.run_queries(
            partial(search, k=evaluation.DEPTH, exhaustive=True), _progress(asked, "exhaustive")
        )
        report["recall_vs_exhaustive@10"] = evaluation.recall(found, truth)
    if judgments:
        report |= evaluation.relevance(found, judgments)
    report["p50_ms"], report["p95_ms"] = np.percentile(latencies, [50, 95]).tolist()
    if json:
        print_json(report)
    else:
        print_table(item for item in report.items() if item[1] is not None)
    if run:
        run.write_text("".join(evaluation.trec_lines(found)), encoding="utf-8")


def _check_writable(run: Path, inputs: list[Path | None]) -> None:
    if run.is_dir() or not os.access(run if run.exists() else run.parent, os.W_OK):
        raise InvalidArgument(f"cannot write {run}; give --run a file in a writable folder")
    if run.exists() and any(path and run.samefile(path) for path in inputs):
        raise InvalidArgument(f"--run would overwrite the input {run}; choose another file")


def _progress(queries: Mapping[str, Any], description: str) -> Iterable[tuple[str, Any]]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(queries.items(), description, console=console, transient=True, disable=hidden)
