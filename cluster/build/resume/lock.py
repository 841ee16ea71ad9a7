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

HEARTBEAT_SECONDS = 1.0
_HEARTBEATS_MISSED = 8
_HEARTBEAT = f"{WORK}.pulse"
_WRITE_TEST = f"{WORK}.trial"

CheckLock = Callable[[], None]  # raises if the claim has been lost


def lock_index(store: Store, note: Callable[[str], None]) -> AbstractContextManager[CheckLock]:
    return _folder_lock(store) if store.is_local else _bucket_lock(store, note)


@contextmanager
def _folder_lock(store: Store) -> Iterator[CheckLock]:
    """The lock is on the folder itself, so it needs no file and ends with this process."""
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
    """The holder keeps changing an object. One that stands still was left by a killed build.

    A holder that was only held up finds another's name in it afterwards, and gives way.
    """
    from latefleet.storage.bucket import Bucket

    name, checked = uuid.uuid4().bytes, time.time()
    # A pulse that waited out an outage would come late, and perhaps over a successor's name.
    hasty = Bucket(store.location, fail_fast=True)

    def heartbeat() -> None:
        with suppress(OSError):
            if _read_heartbeat(hasty).startswith(name):
                hasty.write(_HEARTBEAT, name + uuid.uuid4().bytes)

    def check() -> None:
        nonlocal checked
        if abs(time.time() - checked) < HEARTBEAT_SECONDS:  # this clock runs while a machine sleeps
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
        if not _is_abandoned(store, hasty):
            raise _already_locked(store)
        store.delete([_HEARTBEAT])
        if not store.create(_HEARTBEAT, name):
            raise _already_locked(store)
    releasing: Store = hasty  # a build that failed or was interrupted does not wait for storage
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


def _is_abandoned(store: Store, hasty: Store) -> bool:
    """A pulse counts as missed only if storage took the same requests from us just then."""
    first, missed = _read_heartbeat(store), 0
    try:
        while missed < _HEARTBEATS_MISSED:
            time.sleep(HEARTBEAT_SECONDS)
            try:
                hasty.write(_WRITE_TEST, b"")
                if _read_heartbeat(hasty) != first:
                    return False
                missed += 1
            except OSError:
                store.write(
                    _WRITE_TEST, _read_heartbeat(store)
                )  # waits for storage to return, or gives up
    finally:
        with suppress(OSError):
            hasty.delete([_WRITE_TEST])
    return True


def _already_locked(store: Store) -> InvalidArgument:
    return InvalidArgument(
        f"another build is writing to {store.location}; wait for it to end, or stop it"
    )
