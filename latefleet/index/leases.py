"""Keeps clean-up away from the generations that a slow reader or writer still needs.

Expiry uses the times that writers record, because copies and links change a file's own times.
"""

import json
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

from latefleet.api.errors import LatefleetError
from latefleet.index.history import generations
from latefleet.index.manifest import LEASES
from latefleet.storage.durable import make_folders
from latefleet.storage.store import Store

STAGING = ".staging-"
GRACE_SECONDS = 120.0  # a generation outlives the next commit by this long, even with no lease
LEASE_SECONDS = 600.0
_RENEW_SECONDS = 20.0
_KEY = re.compile(LEASES + r"/[0-9a-f]{32}")


class LeaseRecord(NamedTuple):
    generation: int
    renewed: float  # Unix time
    publishing: bool  # its holder stores groups that no manifest names yet


class Lease:
    """Protects `generation` and all later ones from clean-up. The holder may change `generation`.

    The grace period protects a new holder, so the lease is stored only when it is renewed after
    a newer commit, or at once if `publishing`. A read-only holder has only the grace period.
    """

    def __init__(self, store: Store, generation: int, publishing: bool = False) -> None:
        self.generation, self._publishing = generation, publishing
        self._store, self._key = store, f"{LEASES}/{uuid.uuid4().hex}"
        self._ended, self._storing = threading.Event(), threading.Lock()
        self._is_written = False
        if publishing:
            self._write()
        threading.Thread(target=self._renew_until_closed, name="lease", daemon=True).start()

    def renew(self) -> None:
        with suppress(OSError, LatefleetError):
            # With no generation, the folder may have been moved away, and must not be made again.
            kept = generations(self._store)
            if kept and (self._is_written or kept[-1] != self.generation):
                self._write()

    def close(self) -> None:
        with self._storing, suppress(OSError):
            self._ended.set()
            if self._is_written:
                self._store.delete([self._key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self) -> None:
        record = LeaseRecord(self.generation, time.time(), self._publishing)
        with self._storing:
            if not self._ended.is_set():
                self._store.write(self._key, json.dumps(record._asdict()).encode())
                self._is_written = True

    def _renew_until_closed(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            self.renew()


def live_leases(store: Store) -> list[LeaseRecord]:
    """Returns the leases in force, and deletes the expired ones."""
    live = []
    for key in filter(_KEY.fullmatch, store.keys(LEASES)):
        with suppress(FileNotFoundError, ValueError, TypeError):
            record = LeaseRecord(**json.loads(store.read(key)))
            if record.renewed >= time.time() - LEASE_SECONDS:
                live.append(record)
                continue
        store.delete([key])
    return live


@contextmanager
def staging_folder(store: Store, since: int) -> Iterator[Path]:
    """A folder for new groups, which a lease protects. `since` is the newest generation, or 0."""
    make_folders(store.folder)
    with (
        Lease(store, since, publishing=since > 0),
        TemporaryDirectory(prefix=STAGING, dir=store.folder) as name,
    ):
        yield Path(name)


def staging_folders(store: Store) -> list[Path]:
    """The staging folders that are in use, and any that killed writers left behind."""
    return list(store.folder.glob(f"{STAGING}*"))
