"""A command's TARGET: an index, or the HOST:PORT of a running cluster."""

from pathlib import Path
from typing import TYPE_CHECKING

from latefleet.addresses import is_address
from latefleet.errors import InvalidArgument
from latefleet.status import Status

if TYPE_CHECKING:
    from coordinator import Searcher
    from latefleet.client import Client


def is_cluster(target: str) -> bool:
    return is_address(target) and not Path(target).exists()


def open_target(target: str, model: str | None = None) -> "Client | Searcher":
    if not is_cluster(target):
        from coordinator import Searcher

        return Searcher.open(target, model=model)
    if model is not None:
        raise InvalidArgument("a running cluster has its model already; leave out --model")
    from latefleet.client import Client

    return Client(target)


def target_status(target: str) -> Status:
    if is_cluster(target):
        return open_target(target).status()
    from latefleet.index.reader import Index

    return Status.of_index(Index.open(target))
