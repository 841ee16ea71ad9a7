"""Keeps a second build out of an index that one is writing. The commit has one winner anyway."""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from cluster.build.progress import every
from latefleet.errors import InvalidArgument
from latefleet.index.durable import make_folders
from latefleet.index.manifest import WORK
from latefleet.index.store import Store

PULSE_SECONDS = 1.0
_PULSES_MISSED = 8
_PULSE = f"{WORK}.pulse"


def claim(store: Store, note: Callable[[str], None]) -> AbstractContextManager[None]:
    return _locked(store) if store.is_local else _pulsing(store, note)


@contextmanager
def _locked(store: Store) -> Iterator[None]:
    """The lock is on the folder itself, so it needs no file and ends with this process."""
    is_new = not store.folder.exists()
    make_folders(store.folder)
    descriptor = os.open(store.folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(store) from None
        try:
            yield
        finally:
            if is_new:
                with suppress(OSError):  # it is removed only if empty
                    store.folder.rmdir()
    finally:
        os.close(descriptor)


@contextmanager
def _pulsing(store: Store, note: Callable[[str], None]) -> Iterator[None]:
    """The holder keeps changing an object. One that stands still was left by a killed build."""

    def pulse() -> None:
        with suppress(OSError):
            store.write(_PULSE, uuid.uuid4().bytes)

    def seen() -> bytes | None:
        with suppress(FileNotFoundError):
            return store.read(_PULSE)
        return None

    if not store.create(_PULSE, uuid.uuid4().bytes):
        note(f"Checking whether another build is still writing to {store.location}")
        first = seen()
        for _ in range(_PULSES_MISSED):
            time.sleep(PULSE_SECONDS)
            if seen() != first:
                raise _taken(store)
        store.delete([_PULSE])
        if not store.create(_PULSE, uuid.uuid4().bytes):
            raise _taken(store)
    try:
        with every(PULSE_SECONDS, pulse):
            yield
    finally:
        with suppress(OSError):
            store.delete([_PULSE])


def _taken(store: Store) -> InvalidArgument:
    return InvalidArgument(
        f"another build is writing to {store.location}; wait for it to end, or stop it"
    )
