"""A folder for groups on their way into an index."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from latefleet.index.leases import Lease
from latefleet.storage.durable import make_folders
from latefleet.storage.store import Store

STAGING = ".staging-"


@contextmanager
def staging_folder(store: Store, since: int) -> Iterator[Path]:
    """Clean-up spares what is published meanwhile. `since` is the newest generation, or 0."""
    make_folders(store.folder)
    with (
        Lease(store, since, publishing=since > 0),
        TemporaryDirectory(prefix=STAGING, dir=store.folder) as name,
    ):
        yield Path(name)


def staging_folders(store: Store) -> list[Path]:
    """Those in use, and those that killed writers left."""
    return list(store.folder.glob(f"{STAGING}*"))
