"""Commits the next generation, and retries whenever another writer commits first."""

import errno
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from latefleet.api.errors import (
    DamagedIndex,
    DeadlineExceeded,
    InvalidArgument,
    LatefleetError,
    Unavailable,
)
from latefleet.api.writes import MAX_ABANDONED_WRITES
from latefleet.index.history import child_of, commit, overtaken, read_header
from latefleet.index.manifest import ChangesFile, Manifest
from latefleet.index.reader import Index
from latefleet.index.wal import write_file

_RETRY_SECONDS = 120.0
_MAX_BACKOFF = 0.01
_PATIENCE, _MAX_RESERVED_SECONDS = 4, 10.0  # lost attempts before a reservation, and its length
_ABANDONED_SECONDS = 3600  # how long an abandoned write's id is refused


class Superseded(LatefleetError):
    """Another writer has replaced what this work was made from."""


@dataclass(frozen=True, slots=True)
class Caller:
    """The client of a write. A write that it gave up on must not commit after its next write."""

    write_id: str = ""
    abandoned: Sequence[str] = ()  # the ids of the earlier writes that they gave up on
    has_left: Callable[[], bool] = lambda: False

    def check(self, head: Manifest) -> None:
        if self.has_left() or self.write_id in head.abandoned:
            raise DeadlineExceeded("the caller gave up on the write, so it was not made")

    def abandoned_after(self, head: Manifest) -> dict[str, float]:
        now = round(time.time())
        known = head.abandoned | dict.fromkeys(self.abandoned, now)
        recent = [each for each in known.items() if each[1] > now - _ABANDONED_SECONDS]
        return dict(recent[-MAX_ABANDONED_WRITES:])


IN_PROCESS = Caller()


def commit_next(
    index: Index,
    change: Callable[[Index], Manifest],
    caller: Caller = IN_PROCESS,
    insist: bool = False,
    reserve: float = 0.0,
) -> Index:
    """`change` takes the newest generation and returns the next manifest, on each attempt.

    A slow attempt always loses to a stream of quick writes. With `insist`, it then first commits an
    empty generation, which asks the others to wait `reserve` seconds for the one after it.
    """
    history, deadline, losses, own = index.history, None, 0, None
    while deadline is None or time.monotonic() < deadline:
        index = index.newest(quick=deadline is None)
        if index.generation != own:
            index = _after_reservation(index)
        if index.history is not history:
            raise Unavailable(
                f"{index.store.location} was replaced or cleaned up while this writer worked, and "
                "nothing was changed; try again"
            )
        head, began = index.manifest, time.monotonic()
        try:
            manifest = change(index)
        except DamagedIndex:
            if read_header(index.store, head.generation) != head.header:  # so its files may be gone
                raise overtaken(index.store) from None
            raise
        catalog, abandoned = _catalog_for(manifest, index), caller.abandoned_after(head)
        manifest = replace(manifest, catalog=catalog, abandoned=abandoned, reserved=reserve)
        # This check comes after `head` was read. If the caller still waits, it has not sent its
        # next write, so `head` cannot hold that. If it gives up from here on, its next write either
        # wins this generation number, and the retry checks again, or commits after this one.
        caller.check(head)
        manifest = child_of(index.store, head.header, manifest)
        if commit(index.store, manifest, head):
            return Index(index.store, manifest, index)
        deadline, losses = deadline or time.monotonic() + _RETRY_SECONDS, losses + 1
        if insist and losses >= _PATIENCE:
            seconds = round(min(1 + 3 * (time.monotonic() - began), _MAX_RESERVED_SECONDS), 1)
            index = commit_next(index, lambda head: head.manifest, reserve=seconds)
            own = index.generation
        else:
            time.sleep(random.uniform(0, _MAX_BACKOFF))
    raise Unavailable(f"other writers kept {index.store.location} busy; nothing was changed")


def _after_reservation(index: Index) -> Index:
    end = time.monotonic() + index.manifest.reserved
    while index.manifest.reserved and time.monotonic() < end:
        time.sleep(_MAX_BACKOFF)
        index = index.newest(quick=True)
    return index


def _catalog_for(manifest: Manifest, parent: Index) -> ChangesFile | None:
    """A new base is listed in its first manifest. Later ones share a file, and so stay small."""
    head = parent.manifest
    if (manifest.codebook, manifest.segments) != (head.codebook, head.segments):
        return None
    return head.catalog or write_file(parent.store, head.catalog_content(), head.generation, "json")


@contextmanager
def explaining_os_errors(location: str) -> Iterator[None]:
    try:
        yield
    except DeadlineExceeded:  # which is an OSError too
        raise
    except OSError as error:
        message = f"cannot write to {location}: {error.strerror}"
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise InvalidArgument(f"{message}; make it writable, or change a copy") from None
        raise Unavailable(f"{message}; the same call is safe to make again") from None
