"""`latefleet eval`."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cluster.cli import options
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json, print_note, print_table
from latefleet.api.errors import InvalidArgument
from latefleet.api.specs import search_spec
from latefleet.client.credentials import ClientOptions

if TYPE_CHECKING:
    from cluster.quality.evaluation import Qrels, Run, Searched

Queries = Annotated[Path, Option(help="Query texts, or query vectors in an .npz.")]

_PAPER_QUERY_TOKENS = 32
_PICTURES = (".png", ".svg", ".pdf")
_RECALL = "recall_vs_exhaustive@10"


@options.calls_a_cluster
@options.search_flags("eval")
def evaluate(
    target: options.Target,
    queries: Queries,
    qrels: Annotated[
        Path | None, Option(help="Relevance judgments. Only judged queries are searched.")
    ] = None,
    run: Annotated[Path | None, Option(help="Write the hits here, as a TREC run.")] = None,
    truncate_queries: Annotated[
        bool, Option("--truncate-queries", help="Cut queries at 32 tokens, as the papers do.")
    ] = False,
    query_maxlen: options.QueryMaxlen = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="With --qrels, measure recall against exhaustive too.")
    ] = False,
    losses: Annotated[
        bool, Option("--losses", help="Tell apart what the cascade, compression and model lose.")
    ] = False,
    sample: Annotated[
        int, Option(min=1, help="Queries that compression's loss is measured on.")
    ] = 20,
    sweep: Annotated[
        str | None,
        Option(metavar="SETTING[=VALUE,...]", help="Measure several values of one setting."),
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Draw the sweep in this PNG, SVG or PDF file.")
    ] = None,
    k: Annotated[int, Option("-k", "--k", min=10, help="Hits for each query.")] = 10,
    *,
    keywords: dict[str, Any],
    model: options.Model = None,
    json: options.Json = False,
    credentials: ClientOptions,
) -> None:
    """Measure recall against exhaustive search, relevance and latency."""
    from cluster.quality import evaluation
    from cluster.quality.compression import compression_recall
    from cluster.quality.sweeps import Sweep
    from latefleet.corpus.queries import read_qrels

    search_spec(k, **keywords)  # refuses bad input before an index is loaded
    if truncate_queries and query_maxlen is not None:
        raise InvalidArgument("--truncate-queries is --query-maxlen 32; give only one of them")
    swept = None if sweep is None else Sweep.parse(sweep, k)
    loaded = evaluation.load_queries(queries)
    judgments = read_qrels(qrels) if qrels else None
    if judgments:
        loaded = evaluation.judged_queries(loaded, judgments)
        if missing := len(judgments) - len(loaded):
            print_note(f"{missing:,} judged queries are not in {queries}, and are left out")
        judgments = {name: judgments[name] for name in loaded}
    if run:
        _check_writable("--run", run, others=[queries, qrels])
    if plot:
        _check_plot(plot, has_sweep=bool(swept))
        _check_writable("--plot", plot, others=[queries, qrels, run])

    query_maxlen = _PAPER_QUERY_TOKENS if truncate_queries else query_maxlen
    engine = open_target(target, credentials, model)
    search = partial(engine.search, k=k, query_maxlen=query_maxlen, use_cache=False, **keywords)
    absent = evaluation.absent_documents(engine, judgments) if judgments else set()
    if absent:
        print_note(
            f"{len(absent):,} relevant documents, such as {min(absent)!r}, are not in the index; "
            "they lower nDCG@10 and RR@10, but do not count as the model's loss"
        )

    def measure(label: str, **change: Any) -> tuple["Searched", "Run"]:
        """Returns the searches, and their hits without any whose id is the query's own."""
        changed = partial(search, **change)
        found = evaluation.search_all(changed, loaded, label)
        if not judgments:
            return found, found.hits
        return found, evaluation.without_own(changed, loaded, found.hits, judgments)

    found, ranked = measure("Searching")
    if own := sum(ranked[name] != hits for name, hits in found.hits.items()):
        print_note(f"{own:,} queries found a document with their own id, which is not counted")
    if run:
        run.write_text("".join(evaluation.trec_lines(ranked)), encoding="utf-8")
    if losses or swept:
        loaded = evaluation.encode(engine, loaded, query_maxlen)
    # This fails on an index with no text, so it runs before the slow exhaustive searches.
    kept = compression_recall(engine, loaded, sample) if losses else None
    truth, everything = None, partial(search, k=evaluation.DEPTH, exhaustive=True)
    if exhaustive or losses or swept or not judgments:
        truth = evaluation.search_all(everything, loaded, "Exhaustive").hits

    report: dict[str, Any] = {
        "queries": len(loaded),
        "absent_documents": len(absent) if judgments else None,
        **_figures(found, ranked, truth, judgments),
        "losses": None,
        "sweep": None,
    }
    if truth and kept is not None:
        report["losses"] = {"cascade": 1 - report[_RECALL], "compression": 1 - kept, "model": None}
        if fair := evaluation.attainable(judgments or {}, absent):
            best = evaluation.without_own(everything, loaded, {n: truth[n] for n in fair}, fair)
            report["losses"]["model"] = 1 - evaluation.relevance(best, fair)["nDCG@10"]
    if swept:
        report["sweep"] = []
        for value in swept.values:
            change: dict[str, Any] = {swept.setting: value}
            found, ranked = measure(f"At {value:g}", **change)
            report["sweep"].append(change | _figures(found, ranked, truth, judgments))
    print_json(report) if json else _print_report(report)
    if plot and swept:
        from cluster.quality.plot import draw

        draw(swept.setting, report["sweep"], plot)


def _figures(
    found: "Searched", ranked: "Run", truth: "Run | None", judgments: "Qrels | None"
) -> dict[str, Any]:
    from cluster.quality.evaluation import recall, relevance

    return {
        _RECALL: recall(found.hits, truth) if truth else None,
        **(relevance(ranked, judgments) if judgments else dict.fromkeys(["nDCG@10", "RR@10"])),
        "p50_ms": found.p50_ms,
        "p95_ms": found.p95_ms,
        "bytes_read": round(found.bytes_read),
    }


def _print_report(report: dict[str, Any]) -> None:
    losses = {f"lost by {name}": loss for name, loss in (report["losses"] or {}).items()}
    print_table(item for item in (report | losses).items() if isinstance(item[1], int | float))
    if rows := report["sweep"]:
        names = [name for name, value in rows[0].items() if value is not None]
        print()
        print_table([names, *([row[name] for name in names] for row in rows)])


def _check_plot(plot: Path, has_sweep: bool) -> None:
    if not has_sweep:
        raise InvalidArgument("--plot draws a sweep; add one, such as --sweep effort")
    if plot.suffix.lower() not in _PICTURES:
        raise InvalidArgument(f"--plot's file must end in one of {', '.join(_PICTURES)}")
    if find_spec("matplotlib") is None:
        raise InvalidArgument("--plot needs matplotlib; install it, or the extra `plot`")


def _check_writable(flag: str, path: Path, others: list[Path | None]) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidArgument(f"cannot write {path}; give {flag} a file in a writable folder")
    for other in filter(None, others):
        if path.samefile(other) if path.exists() and other.exists() else path == other:
            raise InvalidArgument(f"{flag} would overwrite the input {path}; choose another file")
