"""Keeps clean-up away from the generations that a slow reader or writer still needs."""

import threading
import uuid
from contextlib import suppress
from typing import Self

from latefleet.index.manifest import LEASES, manifest_key
from latefleet.index.store import Store

GRACE_SECONDS = 120.0  # a generation is kept this long after the next, lease or none
LEASE_SECONDS = 600.0
_RENEW_SECONDS = 20.0


class Lease:
    """Holds `generation`, which may be raised, and all after it.

    The grace covers the start, so nothing is written by a brief holder, or to an index that stands
    still. A holder that cannot write has the grace alone.
    """

    def __init__(self, store: Store, generation: int) -> None:
        self.generation = generation
        self._store, self._key = store, f"{LEASES}/{uuid.uuid4().hex}"
        self._ended = threading.Event()
        self._is_written = False
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def renew(self) -> None:
        generation = self.generation
        with suppress(OSError):
            is_newest = not self._store.exists(manifest_key(generation + 1)) and (
                not generation or self._store.exists(manifest_key(generation))
            )
            if self._is_written or not is_newest:
                self._store.write(self._key, b"%d" % generation)
                self._is_written = True

    def close(self) -> None:
        self._ended.set()
        if self._is_written:
            with suppress(OSError):
                self._store.delete([self._key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _keep(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            self.renew()
