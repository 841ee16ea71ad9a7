"""`latefleet verify`"""

from dataclasses import asdict
from typing import Annotated

import typer

from cluster.cli.terminal import print_json, printable
from latefleet.api.errors import DamagedIndex


def verify(
    index: Annotated[str, typer.Argument(help="The index's folder.")],
    generation: Annotated[
        int | None, typer.Option(help="Check only this generation, not all that are kept.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
) -> None:
    """Check every stored byte against the manifests, and list every damaged file."""
    from cluster.runtime.progress import Progress
    from latefleet.index.verification import verify_index

    with Progress().stage("Hashing", "bytes") as advance:
        report = verify_index(index, generation, advance)
    if json:
        print_json({"ok": not report.damaged, **asdict(report)})
    elif report.damaged:
        for path, fault in report.damaged.items():
            print(printable(f"{path} {fault}"))
    else:
        generations = ", ".join(map(str, report.generations))
        print(f"ok: {report.files:,} files, {report.bytes:,} bytes, generation {generations}")
    if report.damaged:
        raise DamagedIndex(
            f"{index} has damage in {len(report.damaged):,} of {report.files:,} files, the first "
            f"being {next(iter(report.damaged))}; restore them from a copy, or build again"
        )
