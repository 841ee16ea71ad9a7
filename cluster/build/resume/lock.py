"""The lock that keeps a second build out of an index while one is writing to it.

It saves wasted work. Even without it, only one of two builds could commit a generation.
"""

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

HEARTBEAT_SECONDS = 1.0
_HEARTBEATS_MISSED = 8
_HEARTBEAT = f"{WORK}.pulse"
_WRITE_TEST = f"{WORK}.trial"

CheckLock = Callable[[], None]  # raises if the lock has been lost


def lock_index(store: Store, note: Callable[[str], None]) -> AbstractContextManager[CheckLock]:
    return _folder_lock(store) if store.is_local else _bucket_lock(store, note)


@contextmanager
def _folder_lock(store: Store) -> Iterator[CheckLock]:
    """Locks the folder itself, so there is no lock file, and the lock ends with the process."""
    is_new = not store.folder.exists()
    make_folders(store.folder)
    descriptor = os.open(store.folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _already_locked(store) from None
        try:
            yield lambda: None
        finally:
            if is_new:
                with suppress(OSError):  # it is removed only if empty
                    store.folder.rmdir()
    finally:
        os.close(descriptor)


@contextmanager
def _bucket_lock(store: Store, note: Callable[[str], None]) -> Iterator[CheckLock]:
    """A bucket has no locks, so the holder rewrites a heartbeat object every second.

    Another build takes over once the object stops changing. A holder that was only paused then
    finds the other's name in it, and stops.
    """
    from latefleet.storage.bucket import Bucket

    name, checked = uuid.uuid4().bytes, time.time()
    # Heartbeats are not retried: one that arrived after an outage could overwrite a new holder's.
    fail_fast = Bucket(store.location, fail_fast=True)

    def heartbeat() -> None:
        with suppress(OSError):
            if _read_heartbeat(fail_fast).startswith(name):
                fail_fast.write(_HEARTBEAT, name + uuid.uuid4().bytes)

    def check() -> None:
        nonlocal checked
        if abs(time.time() - checked) < HEARTBEAT_SECONDS:  # wall time counts machine sleep
            return
        if not _read_heartbeat(store).startswith(name):
            raise Unavailable(
                f"another build has taken over {store.location}, as this one was silent for "
                f"{_HEARTBEATS_MISSED * HEARTBEAT_SECONDS:g} seconds; if that ends unfinished, "
                "run it again"
            )
        checked = time.time()

    if not store.create(_HEARTBEAT, name):
        note(f"Checking whether another build is still writing to {store.location}")
        if not _is_abandoned(store, fail_fast):
            raise _already_locked(store)
        store.delete([_HEARTBEAT])
        if not store.create(_HEARTBEAT, name):
            raise _already_locked(store)
    releasing: Store = fail_fast  # a failed or interrupted build does not wait for storage
    try:
        with every(HEARTBEAT_SECONDS, heartbeat):
            yield check
        releasing = store
    finally:
        with suppress(OSError):
            if _read_heartbeat(releasing).startswith(name):
                releasing.delete([_HEARTBEAT])


def _read_heartbeat(store: Store) -> bytes:
    with suppress(FileNotFoundError):
        return store.read(_HEARTBEAT)
    return b""


def _is_abandoned(store: Store, fail_fast: Store) -> bool:
    """Whether the heartbeat has stopped. Beats missed in a storage outage do not count."""
    first, missed = _read_heartbeat(store), 0
    try:
        while missed < _HEARTBEATS_MISSED:
            time.sleep(HEARTBEAT_SECONDS)
            try:
                fail_fast.write(_WRITE_TEST, b"")
                if _read_heartbeat(fail_fast) != first:
                    return False
                missed += 1
            except OSError:
                store.write(_WRITE_TEST, _read_heartbeat(store))  # retries until storage returns
    finally:
        with suppress(OSError):
            fail_fast.delete([_WRITE_TEST])
    return True


def _already_locked(store: Store) -> InvalidArgument:
    return InvalidArgument(
        f"another build is writing to {store.location}; wait for it to end, or stop it"
    )
