"""`latefleet snapshot`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from cluster.cli import options
from cluster.cli.target import is_cluster
from cluster.cli.terminal import print_json, print_table
from latefleet.api.errors import InvalidArgument


def snapshot(
    index: options.Index,
    destination: Annotated[
        str, Argument(help="A folder or URL that is empty, or holds an earlier snapshot.")
    ],
    json: options.Json = False,
) -> None:
    """Copy one whole generation while the index serves and changes. Only new files are copied."""
    from cluster.runtime.progress import Progress
    from latefleet.index.updates.snapshot import snapshot

    if is_cluster(index):
        raise InvalidArgument(f"name the folder or URL of the index that {index} serves")
    with Progress().stage("Copying", "bytes") as advance:
        report = asdict(snapshot(index, destination, advance))
    print_json(report) if json else print_table((name, f"{n:,}") for name, n in report.items())
