"""`latefleet scale`."""

from typing import Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.serving.status import print_status
from cluster.cli.target import open_cluster
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
def scale(
    target: Annotated[str, Argument(metavar="HOST:PORT", help="A running cluster.")],
    shards: Annotated[int | None, Option(help="Left out, it stays as it is.")] = None,
    replicas: Annotated[int | None, Option(help="Of each shard.")] = None,
    wait: options.Wait = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Change a cluster's shards and replicas while it serves. Returns when the new ones do."""
    with open_cluster(target, credentials) as client:
        print_status(client.scale(shards, replicas, wait=wait), json)
