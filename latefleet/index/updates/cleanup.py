"""Removes the generations that no reader can need, and the files that only they used."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress

from latefleet.index import leases
from latefleet.index.manifest import (
    CHANGES,
    CODEBOOKS,
    DELETIONS,
    LEASES,
    MANIFESTS,
    SEGMENTS,
    Manifest,
    commit_times,
    is_building,
    manifest_key,
    read_manifest,
)
from latefleet.index.staging import STAGING
from latefleet.index.store import Folder, Store

_KINDS = (CODEBOOKS, SEGMENTS, DELETIONS, CHANGES)
_OUR_NAME = re.compile(r"[a-z]+/[0-9a-f-]{32,36}(/|\.(safetensors|json)|$)")  # spares users' files
_CLOCK = f"{LEASES}/clock"
_ABANDONED_SECONDS = 7 * 86_400
_UNCACHED_SECONDS = 3600


def clean_up(store: Store) -> int:
    """Returns the bytes freed."""
    # These two are asked first, since a build or a lease ends only after its commit.
    building, (now, leased) = is_building(store), _leased(store)
    committed = commit_times(store)
    past_grace = [n for n, when in committed.items() if when <= now - leases.GRACE_SECONDS]
    oldest = max(min([max(past_grace, default=0), *leased]), min(committed))
    used = {key for manifest in _landmarks(store, oldest, max(committed)) for key in manifest.paths}
    doomed: dict[str, int] = {}
    spared = set()
    for kind in _KINDS:
        for key, entry in store.list(kind).items():
            name = _group_of(key)
            # What is newer belongs to a later generation, or to a writer that has yet to commit.
            is_built = kind != CHANGES and "-" not in name
            is_ours = _OUR_NAME.match(key) and (kind == CHANGES) == (key == name)
            if (
                not is_ours
                or name in used
                or entry.modified >= committed[oldest]
                or (building and is_built)
            ):
                spared.add(name)
            doomed[name] = doomed.get(name, 0) + entry.size
    manifests = sorted(store.list(MANIFESTS).items())
    old = {
        key: entry.size for key, entry in manifests if manifest_key(0) < key < manifest_key(oldest)
    }
    for key in old:  # one at a time, oldest first, and before the rest: see `commit`
        store.delete([key])
    for name in doomed.keys() - spared:
        store.delete([name]) if name.startswith(CHANGES) else store.delete_tree(name)
    for folder in store.folder.glob(f"{STAGING}*"):
        with suppress(FileNotFoundError):
            if folder.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(folder)
    return sum(old.values()) + sum(doomed[name] for name in doomed.keys() - spared)


def trim_cache(store: Store, manifest: Manifest) -> None:
    """Drops this node's copies of objects that the index has stopped using."""
    if not store.is_local:
        cache, used, old = (
            Folder(store.folder),
            set(manifest.paths),
            time.time() - _UNCACHED_SECONDS,
        )
        for kind in _KINDS:
            held = cache.list(kind).items()
            cache.delete(
                k for k, entry in held if _group_of(k) not in used and entry.modified < old
            )


def _leased(store: Store) -> tuple[float, list[int]]:
    """The time by the storage's own clock, and the generations that are held."""
    store.write(_CLOCK, b"")
    held, leased = store.list(LEASES), []
    now = held.pop(_CLOCK).modified
    for key, entry in held.items():
        if not _OUR_NAME.match(key):
            continue
        if entry.modified < now - leases.LEASE_SECONDS:
            store.delete([key])
            continue
        with suppress(FileNotFoundError, ValueError):  # it has just ended, or is being written
            leased.append(int(store.read(key)))
    return now, leased


def _landmarks(store: Store, oldest: int, newest: int) -> Iterator[Manifest]:
    """Manifests that between them name every segment of those generations."""
    while True:
        yield (manifest := read_manifest(store, newest))
        if manifest.previous:
            yield read_manifest(store, manifest.previous.generation, manifest.previous.path)
        if newest == oldest:
            return
        newest = max(oldest, manifest.base - 1)


def _group_of(key: str) -> str:
    return "/".join(key.split("/")[:2])
