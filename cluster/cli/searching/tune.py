"""`latefleet tune`."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cluster.cli import options
from cluster.cli.searching.eval import Queries
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json, print_table
from latefleet.api.errors import LatefleetError
from latefleet.api.specs import search_spec
from latefleet.client.credentials import ClientOptions

if TYPE_CHECKING:
    from cluster.quality.tuning import Trial


@options.calls_a_cluster
def tune(
    target: options.Target,
    queries: Queries,
    recall: Annotated[
        float, Option(help="The share of an exhaustive search's hits to keep, such as 0.99.")
    ],
    k: Annotated[int, Option("-k", "--k", help="The number of hits to tune for.")] = 10,
    query_maxlen: options.QueryMaxlen = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Store nothing.")] = False,
    model: options.Model = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Find the cheapest settings that reach a recall, and store them as the index's defaults."""
    from cluster.quality import evaluation, tuning
    from cluster.quality.query_length import compare_lengths
    from cluster.runtime.progress import Progress

    search_spec(k)  # refuses a bad k before an index is loaded
    loaded = evaluation.distinct(evaluation.load_queries(queries))
    names, held_back_names = tuning.split(list(loaded), recall, k)
    engine = open_target(target, credentials, model)
    plain: dict[str, Any] = {"k": k, "fields": [], "use_defaults": False}
    search, batch = partial(engine.search, **plain), partial(engine.search_batch, **plain)

    vectors = evaluation.encode(engine, loaded, query_maxlen)
    truth = evaluation.search_all(partial(search, exhaustive=True), vectors, "Exhaustive").hits
    examples, held_back = (
        [(vectors[n], list(truth[n])) for n in part] for part in (names, held_back_names)
    )
    with Progress().stage("Tuning", "settings") as advance:

        def run(settings: tuning.Settings) -> "Trial":
            advance()
            return tuning.measure(batch, examples, settings)

        tuned = tuning.tune(run, partial(tuning.measure, batch, held_back), recall, k)

    best = tuned.best
    # With --query-maxlen the queries are already truncated, so lengths are not compared.
    texts = [(vectors if query_maxlen else loaded)[name] for name in held_back_names]
    report: dict[str, Any] = {
        "reached": tuned.reached,
        "settings": best.settings,
        "queries": len(examples),
        "recall": best.recall,
        "lower_bound": best.lower_bound,
        "held_back_queries": len(held_back),
        "held_back_recall": tuned.held_back.recall,
        "relative_cost": best.cost / (tuning.measure(batch, examples, {}).cost or 1),
        "generation": None,
        "query_maxlen": compare_lengths(
            partial(search, **best.settings), texts, [ids for _, ids in held_back]
        ),
        "trials": list(map(asdict, tuned.trials)),
    }
    try:
        if tuned.reached and not dry_run:
            report["generation"] = engine.set_defaults({**best.settings, "k": k}).generation
    finally:  # the settings are of use even to someone who may not store them
        print_json(report) if json else _print_report(report)
    if not tuned.reached:
        raise LatefleetError(
            f"a recall of {recall:g} is out of reach, so nothing was stored: no settings show "
            f"more than {min(best.lower_bound, tuned.held_back.recall):.4f}; lower --recall, give "
            "more queries, or use `latefleet search --exhaustive`"
        )


def _print_report(report: dict[str, Any]) -> None:
    flags = (f"--{name.replace('_', '-')} {value:g}" for name, value in report["settings"].items())
    stored = f"as generation {report['generation']}" if report["generation"] else "no"
    rows = [
        ("settings", " ".join(flags)),
        (
            "recall",
            f"{report['recall']:.4f} on {report['queries']:,} queries; at least "
            f"{report['lower_bound']:.4f} with 95% confidence",
        ),
        (
            "held back",
            f"{report['held_back_recall']:.4f} on {report['held_back_queries']:,} queries",
        ),
        ("cost", f"{report['relative_cost']:.2f} times that of the built-in defaults"),
        ("stored", stored),
    ]
    print_table(rows)
    if lengths := report["query_maxlen"]:
        print()
        cells = (["whole" if value is None else value for value in row.values()] for row in lengths)
        print_table([list(lengths[0]), *cells])
