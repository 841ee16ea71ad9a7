"""Removes every stored trace of the documents that have been deleted or replaced."""

import time
from collections.abc import Callable
from contextlib import suppress

from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.api.results import Compaction
from latefleet.index import leases
from latefleet.index.history import generations, is_building
from latefleet.index.manifest import WORK
from latefleet.index.updates.cleanup import clean_up, trim_cache, unused_paths
from latefleet.index.updates.commits import Superseded, commit_next, explaining_os_errors
from latefleet.index.updates.compaction import compact
from latefleet.index.updates.editor import Editor

_POLL_SECONDS = 5.0


def erase(editor: Editor, on_waiting: Callable[[], None] = lambda: None) -> Compaction:
    """Returns once no file of the index has anything that was removed before the call.

    Other processes may write meanwhile. It gives up what `switch --back` would return to.
    """
    store = editor.index.store
    if is_building(store):
        raise InvalidArgument(
            f"{store.location} has an unfinished build, whose files may hold the documents; "
            f"finish it, or remove {WORK} there"
        )
    result = editor.compact(drop_previous=True)
    with explaining_os_errors(store.location):
        # A write during a compaction may have merged older rows into its own file of the log.
        flushed = editor.index.newest()
        while flushed.manifest.logs and flushed.manifest.base <= result.generation:
            with suppress(Superseded):
                compact(flushed, thorough=False)
            flushed = flushed.newest()
        # Clean-up keeps the files that were written for the oldest generation that it keeps.
        clean = commit_next(flushed, lambda head: head.manifest)
        stale = unused_paths(store, clean.manifest)
        deadline = time.monotonic() + 2 * leases.GRACE_SECONDS + leases.LEASE_SECONDS
        while True:
            result.freed_bytes += clean_up(store)
            stale &= unused_paths(store, clean.newest().manifest)
            if (oldest := generations(store)[0]) >= clean.generation and not stale:
                break
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"a reader or writer still holds generation {oldest} of {store.location}, so "
                    "some deleted documents remain; run this again when it has ended"
                )
            on_waiting()
            time.sleep(_POLL_SECONDS)
        trim_cache(store, 0)
    result.generation = clean.generation
    return result
