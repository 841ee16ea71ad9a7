"""Removes every stored trace of the documents that have been deleted or replaced."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.index import leases
from latefleet.index.history import generations, is_building
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from latefleet.index.updates.cleanup import clean_up, trim_cache, unused_paths
from latefleet.index.updates.commits import Superseded, commit_next, explaining_os_errors
from latefleet.index.updates.compaction import compact

_POLL_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Erasure:
    generation: int  # no earlier one is left
    freed_bytes: int


def erase(index: Index, on_waiting: Callable[[], None] = lambda: None) -> Erasure:
    """Returns once no file of the index has anything that was removed before the call.

    Other processes may write meanwhile. It gives up what `switch --back` would return to.
    """
    store = index.store
    if is_building(store):
        raise InvalidArgument(
            f"{store.location} has an unfinished build, whose files may hold the documents; "
            f"finish it, or remove {WORK} there"
        )
    with explaining_os_errors(store.location):
        epoch = index.newest().manifest.epoch
        erasure = _erase_once(index, on_waiting)
        # A retraining or a switch that was under way has brought older documents in again. No
        # such work can outlast the first round, which waited for its lease.
        if index.newest().manifest.epoch != epoch:
            again = _erase_once(index, on_waiting)
            erasure = replace(again, freed_bytes=erasure.freed_bytes + again.freed_bytes)
        trim_cache(store, 0)
    return erasure


def _erase_once(index: Index, on_waiting: Callable[[], None]) -> Erasure:
    # A write during the first may merge older rows into its own file, which the second takes.
    index = _compacted(_compacted(index, thorough=True), thorough=False)
    # Clean-up also keeps the unused files that were written for its oldest generation.
    clean = commit_next(index, lambda head: replace(head.manifest, previous=None))
    return Erasure(clean.generation, _wait_until_oldest(clean, on_waiting))


def _compacted(index: Index, thorough: bool) -> Index:
    while True:
        with suppress(Superseded):
            return compact(index.newest(), thorough)


def _wait_until_oldest(index: Index, on_waiting: Callable[[], None]) -> int:
    """Cleans up until all that is older than this generation has gone. Returns the bytes freed."""
    store, freed = index.store, 0
    stale = unused_paths(store, index.manifest)
    deadline = time.monotonic() + 2 * leases.GRACE_SECONDS + leases.LEASE_SECONDS
    while True:
        freed += clean_up(store)
        stale &= unused_paths(store, index.newest().manifest)
        if (oldest := generations(store)[0]) >= index.generation and not stale:
            return freed
        if time.monotonic() > deadline:
            raise Unavailable(
                f"a reader or writer still holds generation {oldest} of {store.location}, so some "
                "deleted documents remain; run this again when it has ended"
            )
        on_waiting()
        time.sleep(_POLL_SECONDS)
