"""`latefleet rerank`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.searching.search import print_hits, print_notes
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json, print_note
from latefleet.api.requests import check_query
from latefleet.api.specs import check_candidates
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
@options.search_flags("rerank")
def rerank(
    target: options.Target,
    query: Annotated[str, Argument(help="The text to score against.")],
    ids: Annotated[list[str] | None, Argument(metavar="ID...")] = None,
    ids_file: Annotated[Path | None, Option(help="One id on each line.")] = None,
    text: Annotated[list[str] | None, Option(help="A text, in place of ids. Repeat it.")] = None,
    k: Annotated[int | None, Option("-k", "--k", help="Hits wanted. By default all.")] = None,
    *,
    keywords: dict[str, Any],
    model: options.Model = None,
    json: options.Json = False,
    credentials: ClientOptions,
) -> None:
    """Order stored documents, or texts, by MaxSim."""
    check_query(query)
    given = check_candidates(options.listed_ids(ids, ids_file), text)
    searcher = open_target(target, credentials, model)
    result = searcher.rerank(query, given.ids, texts=given.texts, k=k, **keywords)
    print_notes(result)
    if result.unknown_ids:
        excluded = ", or excluded by the filter" if keywords["filter"] else ""
        print_note(f"not in the index{excluded}: {', '.join(result.unknown_ids)}")
    print_json(asdict(result)) if json else print_hits(result.hits, keywords["fields"])
