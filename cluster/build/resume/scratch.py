"""Folders in a node's temporary directory that do not pile up when their workers are killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "latefleet-staging-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Its owner holds a lock on it, which ends with the owner's process."""
    remove_abandoned()
    made = Path(tempfile.mkdtemp(prefix="latefleet-"))
    with _locked(made):  # before it has a name that others look for
        folder = made.rename(made.with_name(_PREFIX + made.name.removeprefix("latefleet-")))
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


def remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder):  # in use, another user's, or just gone
            shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
