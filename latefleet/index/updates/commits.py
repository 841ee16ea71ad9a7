"""Commits the next generation, again after each writer that gets there first."""

import errno
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from latefleet.errors import InvalidArgument, LatefleetError, Unavailable
from latefleet.index.manifest import Manifest, commit
from latefleet.index.reader import Index

_PATIENCE_SECONDS = 120.0
_LONGEST_PAUSE = 0.01


class Superseded(LatefleetError):
    """Another writer has replaced what this work was made from."""


def commit_next(index: Index, change: Callable[[Index], Manifest]) -> Index:
    """`change` says what is to follow the generation that it is given, which is the newest."""
    since, deadline = index.generation, None
    while deadline is None or time.monotonic() < deadline:
        index = index.newest()
        manifest = replace(change(index), generation=index.generation + 1)
        if commit(index.store, manifest, since):
            return Index(index.store, manifest, index)
        deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
        time.sleep(random.uniform(0, _LONGEST_PAUSE))
    raise Unavailable(f"other writers kept {index.store.location} busy; nothing was changed")


@contextmanager
def explaining_os_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write to {location}: {error.strerror}"
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise InvalidArgument(f"{message}; make it writable, or change a copy") from None
        raise Unavailable(f"{message}; the same call is safe to make again") from None
