"""`latefleet count` and `scan`."""

import sys
from json import dumps
from typing import Annotated

from typer import Option

from cluster.cli import options
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json
from latefleet.api.scans import scan_spec
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
def count(
    target: options.Target,
    filter: options.FilterJson = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Print how many documents pass a filter."""
    checked = options.given_filter(filter)
    found = open_target(target, credentials).count(checked)
    print_json({"count": found} if json else found)


@options.calls_a_cluster
def scan(
    target: options.Target,
    filter: options.FilterJson = None,
    fields: Annotated[
        str | None, Option(help="Of text, metadata and metadata.PATH, by commas. By default all.")
    ] = None,
    after: Annotated[str, Option(metavar="ID", help="Leave out the ids up to this one.")] = "",
    *,
    credentials: ClientOptions,
) -> None:
    """Print documents as JSON Lines, in the order of their ids."""
    checked, chosen = options.given_filter(filter), options.given_fields(fields)
    selection = scan_spec(checked, chosen).selection  # refuses bad input before an index is loaded
    has_metadata = chosen is None or any(field.startswith("metadata") for field in chosen)
    shown = ["id", *["text"] * selection.has("text"), *["metadata"] * has_metadata]
    for document in open_target(target, credentials).scan(checked, fields=chosen, after=after):
        sys.stdout.write(dumps({name: getattr(document, name) for name in shown}) + "\n")
