"""`latefleet switch`."""

from typing import Annotated

from typer import Option

from cluster.cli import options
from cluster.cli.indexing.corpus_options import DiscardWrites, Since
from cluster.cli.serving.status import print_status
from cluster.cli.target import is_cluster
from latefleet.api.errors import InvalidArgument


def switch(
    index: options.Index,
    to: Annotated[str | None, Option(metavar="INDEX", help="Take this one's content.")] = None,
    back: Annotated[bool, Option("--back", help="Undo the last rebuild or switch.")] = False,
    since: Since = None,
    discard_writes: DiscardWrites = False,
    model: options.Model = None,
    json: options.Json = False,
) -> None:
    """Replace an index's content and model at once. Clusters that serve it follow."""
    from latefleet.index.reader import Index
    from latefleet.index.updates.commits import explaining_os_errors
    from latefleet.index.updates.swap import switch_back, switch_to

    if (to is not None) == back or (back and since is not None):
        raise InvalidArgument("give either --to INDEX, with --since if it is needed, or --back")
    if is_cluster(index):
        raise InvalidArgument(f"name the index that {index} serves; the cluster then follows it")
    with explaining_os_errors(index):
        if to is None:
            switched = switch_back(Index.open(index), discard_writes, model)
        else:
            switched = switch_to(Index.open(index), Index.open(to), since, discard_writes, model)
    print_status(switched.status(), json)
