"""Keeps a second build out of an index that one is writing. The commit has one winner anyway."""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from cluster.runtime.progress import every
from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.index.manifest import WORK
from latefleet.storage.durable import make_folders
from latefleet.storage.store import Store

PULSE_SECONDS = 1.0
_PULSES_MISSED = 8
_PULSE = f"{WORK}.pulse"
_TRIAL = f"{WORK}.trial"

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
    from latefleet.storage.bucket import Bucket

    name, checked = uuid.uuid4().bytes, time.time()
    # A pulse that waited out an outage would come late, and perhaps over a successor's name.
    hasty = Bucket(store.location, hasty=True)

    def pulse() -> None:
        with suppress(OSError):
            if _seen(hasty).startswith(name):
                hasty.write(_PULSE, name + uuid.uuid4().bytes)

    def check() -> None:
        nonlocal checked
        if abs(time.time() - checked) < PULSE_SECONDS:  # this clock runs while a machine sleeps
            return
        if not _seen(store).startswith(name):
            raise Unavailable(
                f"another build has taken over {store.location}, as this one was silent for "
                f"{_PULSES_MISSED * PULSE_SECONDS:g} seconds; if that ends unfinished, run it again"
            )
        checked = time.time()

    if not store.create(_PULSE, name):
        note(f"Checking whether another build is still writing to {store.location}")
        if not _stands_still(store, hasty):
            raise _taken(store)
        store.delete([_PULSE])
        if not store.create(_PULSE, name):
            raise _taken(store)
    releasing: Store = hasty  # a build that failed or was interrupted does not wait for storage
    try:
        with every(PULSE_SECONDS, pulse):
            yield check
        releasing = store
    finally:
        with suppress(OSError):
            if _seen(releasing).startswith(name):
                releasing.delete([_PULSE])


def _seen(store: Store) -> bytes:
    with suppress(FileNotFoundError):
        return store.read(_PULSE)
    return b""


def _stands_still(store: Store, hasty: Store) -> bool:
    """A pulse counts as missed only if storage took the same requests from us just then."""
    first, missed = _seen(store), 0
    try:
        while missed < _PULSES_MISSED:
            time.sleep(PULSE_SECONDS)
            try:
                hasty.write(_TRIAL, b"")
                if _seen(hasty) != first:
                    return False
                missed += 1
            except OSError:
                store.write(_TRIAL, _seen(store))  # waits for storage to return, or gives up
    finally:
        with suppress(OSError):
            hasty.delete([_TRIAL])
    return True


def _taken(store: Store) -> InvalidArgument:
    return InvalidArgument(
        f"another build is writing to {store.location}; wait for it to end, or stop it"
    )
