"""Temporary folders on a node. Those of killed workers are removed by the next worker."""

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
    """Yields a folder that this process keeps locked, so that others can tell it is in use."""
    remove_abandoned()
    made = Path(tempfile.mkdtemp(prefix="latefleet-"))
    with _locked(made):  # locked before it gets the prefix that `remove_abandoned` looks for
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
