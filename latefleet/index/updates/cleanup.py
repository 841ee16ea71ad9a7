"""Removes the generations that no reader can need, and the files that only they used."""

import re
import shutil
import threading
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from latefleet.api.errors import LatefleetError
from latefleet.index import leases
from latefleet.index.history import find_generation, generations, is_building, read_header
from latefleet.index.leases import live_leases, staging_folders
from latefleet.index.manifest import (
    CHANGES,
    CODEBOOKS,
    DELETIONS,
    MANIFESTS,
    SEGMENTS,
    WORK,
    Manifest,
    manifest_key,
    read_manifest,
)
from latefleet.storage.folder import Folder
from latefleet.storage.store import Store

_KINDS = (CODEBOOKS, SEGMENTS, DELETIONS, CHANGES)
# A file that a user put in those folders matches neither pattern, so it is never removed.
_WAL_KEY = re.compile(CHANGES + r"/(?:([0-9]+)-)?[0-9a-f]{32}\.(safetensors|json|journal)")
_GROUP = re.compile(rf"({CODEBOOKS}|{SEGMENTS}|{DELETIONS})/[0-9a-f-]{{32,36}}/")
_UNCACHED_SECONDS = 30.0


def clean_up(store: Store) -> int:
    """Returns the bytes freed. It writes nothing, so it works on a full disk."""
    # The order matters. A writer takes its lease before it stores a group, and ends the lease
    # after its commit. So a group that is listed here is seen to be leased, or to be in use.
    stored = {key: entry.size for kind in _KINDS for key, entry in store.list(kind).items()}
    staging = staging_folders(store)
    building, leased = is_building(store), live_leases(store)
    publishing = any(lease.publishing for lease in leased)
    newest = read_manifest(store, find_generation(store))
    kept = _to_keep(store, newest, [lease.generation for lease in leased])
    used = {path for manifest in _boundary_manifests(store, kept) for path in manifest.paths}

    def is_garbage(key: str) -> bool:
        if wal := _WAL_KEY.match(key):
            return int(wal[1] or 0) < kept[0]
        is_built = "-" not in _group_of(key)  # a running build may publish the same name again
        return bool(_GROUP.match(key)) and not publishing and not (building and is_built)

    garbage: Counter[str] = Counter()
    for key, size in stored.items():
        if _group_of(key) not in used and is_garbage(key):
            garbage[_group_of(key)] += size
    manifests = {
        key: entry.size
        for key, entry in sorted(store.list(MANIFESTS).items())
        if manifest_key(0) < key < manifest_key(kept[0])
    }
    if read_header(store, newest.generation) != newest.header:  # the index was replaced meanwhile
        return 0
    for key in manifests:  # one at a time, oldest first, and before the rest: see `commit`
        store.delete([key])
    for name in garbage:
        store.delete([name]) if name.startswith(CHANGES) else store.delete_tree(name)
    for folder in () if publishing else staging:
        garbage[folder.name] = sum(entry.size for entry in Folder(folder).list().values())
        shutil.rmtree(folder, ignore_errors=True)
    return sum(manifests.values()) + garbage.total()


def unused_paths(store: Store, manifest: Manifest) -> set[str]:
    """The groups, files of changes/ and staging folders that `manifest` does not name."""
    keys = (key for kind in _KINDS for key in store.list(kind))
    stored = {_group_of(key) for key in keys if _WAL_KEY.match(key) or _GROUP.match(key)}
    return stored - set(manifest.paths) | {folder.name for folder in staging_folders(store)}


def trim_cache(store: Store, age: float | None = None) -> None:
    """Drops this node's copies of objects that the index has stopped using.

    A copy that is younger than `age` stays, since another process may be about to open it.
    """
    if store.is_local:
        return
    cache, old = Folder(store.folder), time.time() - (_UNCACHED_SECONDS if age is None else age)
    used = set(read_manifest(store, find_generation(store)).paths)
    for kind in _KINDS if is_building(store) else (*_KINDS, WORK):
        held = cache.list(kind)
        recent = {_group_of(key) for key, info in held.items() if info.modified > old}
        for name in set(map(_group_of, held)) - used - recent:
            cache.delete([name]) if name in held else cache.delete_tree(name)


def keep_cache_trimmed(store: Store, ended: threading.Event) -> None:
    """Starts a thread, so that what is erased from a bucket leaves this node too."""

    def run() -> None:
        while not ended.wait(_UNCACHED_SECONDS):
            with suppress(OSError, LatefleetError):
                trim_cache(store)

    if not store.is_local:
        threading.Thread(target=run, name="cache", daemon=True).start()


def _to_keep(store: Store, newest: Manifest, leased: list[int]) -> list[int]:
    """The generations to keep: the newest, those in their grace period, and leased ones."""
    stored = [each for each in generations(store) if each < newest.generation]
    stored.append(newest.generation)

    def committed(generation: int) -> float:
        header = read_header(store, generation)
        return header.committed if header else 0.0

    first = bisect_right(stored, time.time() - leases.GRACE_SECONDS, key=committed) - 1
    return stored[max(0, min([first, *(bisect_left(stored, each) for each in leased)])) :]


def _boundary_manifests(store: Store, kept: list[int]) -> Iterator[Manifest]:
    """The first and last manifests of each base, and the manifests they can switch back to.

    They name every file of `kept` except some log files, which their keys protect.
    """
    last = len(kept) - 1
    while last >= 0:
        yield (manifest := read_manifest(store, kept[last]))
        if manifest.previous:
            yield read_manifest(store, manifest.previous.generation, manifest.previous.path)
        if (first := bisect_left(kept, manifest.base)) < last:
            yield read_manifest(store, kept[first])
        last = min(first, last) - 1


def _group_of(key: str) -> str:
    return "/".join(key.split("/")[:2])
