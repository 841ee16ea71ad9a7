"""Keeps a second build out of an index that one is writing. The commit has one winner anyway."""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from cluster.build.progress import every
from latefleet.errors import InvalidArgument, Unavailable
from latefleet.index.durable import make_folders
from latefleet.index.manifest import WORK
from latefleet.index.store import Store

PULSE_SECONDS = 1.0
_PULSES_MISSED = 8
_PULSE = f"{WORK}.pulse"

Check = Callable[[], None]  # raises if the claim has been lost


def claim(store: Store, note: Callable[[str], None]) -> AbstractContextManager[Check]:
    return _locked(store) if store.is_local else _pulsing(store, note)


@contextmanager
def _locked(store: Store) -> Iterator[Check]:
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
            yield lambda: None
        finally:
            if is_new:
                with suppress(OSError):  # it is removed only if empty
                    store.folder.rmdir()
    finally:
        os.close(descriptor)


@contextmanager
def _pulsing(store: Store, note: Callable[[str], None]) -> Iterator[Check]:
    """The holder keeps changing an object. One that stands still was left by a killed build.

    A holder that was only held up finds another's name in it afterwards, and gives way.
    """
    name, checked = uuid.uuid4().bytes, time.time()

    def seen() -> bytes:
        with suppress(FileNotFoundError):
            return store.read(_PULSE)
        return b""

    def pulse() -> None:
        with suppress(OSError):
            if seen().startswith(name):
                store.write(_PULSE, name + uuid.uuid4().bytes)

    def check() -> None:
        nonlocal checked
        if abs(time.time() - checked) < PULSE_SECONDS:  # this clock runs while a machine sleeps
            return
        if not seen().startswith(name):
            raise Unavailable(
                f"another build has taken over {store.location}, as this one was silent for "
                f"{_PULSES_MISSED * PULSE_SECONDS:g} seconds; if that ends unfinished, run it again"
            )
        checked = time.time()

    if not store.create(_PULSE, name):
        note(f"Checking whether another build is still writing to {store.location}")
        first = seen()
        for _ in range(_PULSES_MISSED):
            time.sleep(PULSE_SECONDS)
            if seen() != first:
                raise _taken(store)
        store.delete([_PULSE])
        if not store.create(_PULSE, name):
            raise _taken(store)
    try:
        with every(PULSE_SECONDS, pulse):
            yield check
    finally:
        with suppress(OSError):
            if seen().startswith(name):
                store.delete([_PULSE])


def _taken(store: Store) -> InvalidArgument:
    return InvalidArgument(
        f"another build is writing to {store.location}; wait for it to end, or stop it"
    )
