"""A command's TARGET: an index, or the HOST:PORT of a running cluster."""

from pathlib import Path
from typing import TYPE_CHECKING

from latefleet.api.addresses import is_address
from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter
from latefleet.api.results import WriteResult
from latefleet.api.status import Status
from latefleet.client.credentials import ClientOptions

if TYPE_CHECKING:
    from coordinator import Searcher
    from latefleet.client.clients import Client
    from latefleet.index.updates.editor import LocalEditor


def is_cluster(target: str) -> bool:
    return is_address(target) and not Path(target).exists()


def open_target(
    target: str, credentials: ClientOptions, model: str | None = None
) -> "Client | Searcher":
    if not is_cluster(target):
        from coordinator import Searcher

        return Searcher.open(target, model=model)
    return open_cluster(target, credentials, model)


def open_editor(
    target: str, credentials: ClientOptions, model: str | None = None
) -> "Client | LocalEditor":
    """Opens a target for writes, which need no shard loaded."""
    if is_cluster(target):
        return open_cluster(target, credentials, model)
    from latefleet.encoder.cache import EncoderCache
    from latefleet.index.reader import Index
    from latefleet.index.updates.editor import LocalEditor

    return LocalEditor(Index.open(target), EncoderCache(model))


def held_ids(editor: "Client | LocalEditor", ids: list[str]) -> list[str]:
    from latefleet.client.clients import Client
    from latefleet.index.lookup import locate

    if isinstance(editor, Client):
        return [document.id for document in editor.get(ids) if document] if ids else []
    return list(locate(editor.index, ids))


def delete_matching(editor: "Client | LocalEditor", filter_: Filter) -> WriteResult:
    from latefleet.client.clients import Client

    if isinstance(editor, Client):
        return editor.delete(filter=filter_)  # type: ignore[arg-type]
    return editor.delete_matching(filter_)


def open_cluster(target: str, credentials: ClientOptions, model: str | None = None) -> "Client":
    if model is not None:
        raise InvalidArgument("a running cluster has its model already; leave out --model")
    from latefleet.client.clients import Client

    return Client(target, **credentials)


def target_status(target: str, credentials: ClientOptions) -> Status:
    if is_cluster(target):
        return open_cluster(target, credentials).status()
    from latefleet.index.reader import Index
    from latefleet.index.verification import check_quickly

    index = Index.open(target)
    check_quickly(index.store, index.manifest)
    return index.status()
