"""`latefleet erase`."""

from dataclasses import asdict
from functools import cache

from cluster.cli import options
from cluster.cli.target import is_cluster
from cluster.cli.terminal import print_json, print_note, print_table
from latefleet.api.errors import InvalidArgument


def erase(index: options.Index, json: options.Json = False) -> None:
    """Remove every trace of deleted and replaced documents, and what `switch --back` restores."""
    from latefleet.index.reader import Index
    from latefleet.index.updates.erasure import erase

    @cache
    def say_why() -> None:
        print_note("waiting about two minutes, until no search can need the older files")

    if is_cluster(index):
        raise InvalidArgument(f"name the folder or URL of the index that {index} serves")
    report = asdict(erase(Index.open(index), say_why))
    print_json(report) if json else print_table(report.items())
