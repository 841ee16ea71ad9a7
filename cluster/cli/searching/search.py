"""`latefleet search`."""

from dataclasses import asdict
from json import dumps
from typing import Annotated, Any

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.target import is_cluster, open_target
from cluster.cli.terminal import print_json, print_note, print_table
from latefleet.api.requests import check_query
from latefleet.api.results import TRACE_COUNTERS, Hit, RetrievalTrace, SearchResult
from latefleet.api.specs import search_spec
from latefleet.client.credentials import ClientOptions

_EXCERPT_CHARACTERS = 100


@options.calls_a_cluster
@options.search_flags("search")
def search(
    target: options.Target,
    query: Annotated[str, Argument(help="The text to search for.")],
    k: Annotated[int, Option("-k", "--k", help="Hits wanted.")] = 10,
    trace: Annotated[bool, Option("--trace", help="Print what each stage did.")] = False,
    *,
    keywords: dict[str, Any],
    model: options.Model = None,
    json: options.Json = False,
    credentials: ClientOptions,
) -> None:
    """Search an index or a running cluster."""
    search_spec(k, **keywords)  # refuses bad input before an index is loaded
    check_query(query)
    searcher = open_target(target, credentials, model)
    if trace and not is_cluster(target):
        # Warms up, so that the trace does not time loading the model.
        searcher.search(query, k=1, use_cache=False)
    result = searcher.search(query, k=k, **keywords)
    print_notes(result)
    if json:
        print_json(asdict(result))
        return
    print_hits(result.hits, keywords["fields"], keywords["offset"])
    if keywords["explain"]:
        for hit in result.hits:
            _print_matches(hit)
    if trace:
        _print_trace(result.trace)


def print_notes(result: SearchResult) -> None:
    for warning in result.warnings:
        print_note(f"warning: {warning}")
    if result.missing_shards:
        print_note(f"not searched: shard {', '.join(map(str, result.missing_shards))}")


def print_hits(hits: list[Hit], fields: list[str] | None, offset: int = 0) -> None:
    """The text is the best passage. Metadata has a column only if `fields` names some."""
    rows: list[list[Any]] = [["rank", "score", "id", "text", "metadata"]]
    for rank, hit in enumerate(hits, offset + 1):
        metadata = dumps(hit.metadata, ensure_ascii=False)
        rows.append([rank, hit.score, hit.id, _excerpt((hit.passage or hit).text), metadata])
    has_metadata = any(field.startswith("metadata") for field in fields or ())
    print_table(row if has_metadata else row[:-1] for row in rows)


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _EXCERPT_CHARACTERS else line[: _EXCERPT_CHARACTERS - 3] + "..."


def _print_matches(hit: Hit) -> None:
    rows = [
        (
            each.query_token,
            each.score,
            each.token or "-",
            f"{each.start}:{each.end}" if each.token else "",
        )
        for each in hit.matches
    ]
    print()
    print_table(
        [("query token", "score", f"in {hit.id}", "span"), *rows, ("sum", hit.score, "", "")]
    )


def _print_trace(trace: RetrievalTrace) -> None:
    shards = [f"shard {number}" for number in range(len(trace.shards))]
    columns = [trace, *trace.shards]
    stages = [[name, *(part.stages.get(name, "") for part in columns)] for name in trace.stages]
    latency = ["latency_ms", *(part.latency_ms for part in columns)]
    print()
    print_table([["stage", "ms", *shards], *stages, latency])
    counters = [
        [name, *(getattr(part, name) for part in columns)]
        for name in (*TRACE_COUNTERS, "budget_reached")
    ]
    print()
    print_table([["counter", "total", *shards], *counters])
