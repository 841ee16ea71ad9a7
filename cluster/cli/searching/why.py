"""`latefleet why`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json, printable
from latefleet.api.requests import check_query
from latefleet.api.specs import search_spec
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
@options.search_flags("why")
def why(
    target: options.Target,
    query: Annotated[str, Argument(help="The text that was searched for.")],
    id: Annotated[str, Argument(help="The document that was expected.")],
    k: Annotated[int, Option("-k", "--k", help="Hits wanted.")] = 10,
    *,
    keywords: dict[str, Any],
    model: options.Model = None,
    json: options.Json = False,
    credentials: ClientOptions,
) -> None:
    """Say which stage of a search lost a document, and what would find it."""
    search_spec(k, **keywords)  # refuses bad input before an index is loaded
    check_query(query)
    verdict = open_target(target, credentials, model).why(query, id, k=k, **keywords)
    if json:
        print_json(asdict(verdict))
    else:
        stage = f"lost at {verdict.lost_at}" if verdict.lost_at else "found"
        print(printable(f"{stage}: {verdict.reason}"))
