"""Removes the generations that no reader can need, and the files that only they used."""

import re
import shutil
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

from latefleet.index import leases
from latefleet.index.history import find_generation, generations, is_building, read_header
from latefleet.index.leases import live_leases, staging_folders
from latefleet.index.manifest import (
    CHANGES,
    CODEBOOKS,
    DELETIONS,
    MANIFESTS,
    SEGMENTS,
    Manifest,
    manifest_key,
    read_manifest,
)
from latefleet.storage.folder import Folder
from latefleet.storage.store import Store

_KINDS = (CODEBOOKS, SEGMENTS, DELETIONS, CHANGES)
# A file that a user put in those folders matches neither pattern, so it is never removed.
_WAL_KEY = re.compile(CHANGES + r"/(?:([0-9]+)-)?[0-9a-f]{32}\.(safetensors|json)")
_GROUP = re.compile(rf"({CODEBOOKS}|{SEGMENTS}|{DELETIONS})/[0-9a-f-]{{32,36}}/")
_UNCACHED_SECONDS = 3600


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


def trim_cache(store: Store, manifest: Manifest) -> None:
    """Drops this node's copies of objects that the index has stopped using."""
    cache, used, old = Folder(store.folder), set(manifest.paths), time.time() - _UNCACHED_SECONDS
    for kind in () if store.is_local else _KINDS:
        held = cache.list(kind).items()
        cache.delete(k for k, info in held if _group_of(k) not in used and info.modified < old)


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
