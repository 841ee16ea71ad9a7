"""`latefleet status` and `latefleet scale`, which both print a cluster's status."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.target import open_cluster, target_status
from cluster.cli.terminal import print_json, print_note, print_table
from latefleet.api.status import Status
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
def status(
    target: options.Target,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Show an index's size and, for a running cluster, the state of each replica."""
    print_status(target_status(target, credentials), json)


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


def print_status(status: Status, json: bool) -> None:
    report = asdict(status)
    if json:
        print_json(report)
        return
    shards, defaults, advice = (report.pop(n) for n in ("shards", "search_defaults", "advice"))
    if advice:
        print_note(advice)
    if not shards:
        del report["replicas"]
    report["model"] = report["model"] or "none: searched with vectors"
    if defaults:
        report["search_defaults"] = " ".join(f"{name}={value}" for name, value in defaults.items())
    print_table((name, v if isinstance(v, str) else f"{v:,}") for name, v in report.items())
    if shards:
        print()
        rows = [list({**shard, "pid": str(shard["pid"])}.values()) for shard in shards]
        print_table([list(shards[0]), *rows])
