"""`latefleet scale`."""

from typing import Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.status import print_status
from cluster.target import open_cluster


def scale(
    target: Annotated[str, Argument(metavar="HOST:PORT", help="A running cluster.")],
    shards: Annotated[int | None, Option(help="Left out, it stays as it is.")] = None,
    replicas: Annotated[int | None, Option(help="Of each shard.")] = None,
    wait: options.Wait = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    json: options.Json = False,
) -> None:
    """Change a cluster's shards and replicas while it serves. Returns when the new ones do."""
    with open_cluster(target, options.credentials(token_file, tls_ca, tls_cert, tls_key)) as client:
        print_status(client.scale(shards, replicas, wait=wait), json)
