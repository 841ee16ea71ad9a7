"""`latefleet export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cluster.cli import options
from cluster.cli.messages import interruptible
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json, print_table
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
def export(
    target: options.Target,
    out: Annotated[Path, Option(help="The file to write: .jsonl, .jsonl.gz or .parquet.")],
    filter: options.FilterJson = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Write one generation's documents to a file that `build` and `upsert` read back."""
    from cluster.cli.documents.formats import replacing, writer_for

    write, checked = writer_for(out), options.given_filter(filter)
    with interruptible(f"interrupted; {out} is as it was"), replacing(out) as file:
        documents = open_target(target, credentials).scan(checked, vectors="given")
        report = {"exported": write(documents, file), "generation": documents.generation}
    print_json(report) if json else print_table(report.items())
