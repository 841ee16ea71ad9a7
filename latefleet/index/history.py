"""An index's generations: lists them, tells which follows from which, and commits the next."""

import re
import time
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from latefleet.api.errors import DamagedIndex, InvalidArgument, Unavailable
from latefleet.index.manifest import (
    _HEADER_BYTES,
    CODEBOOKS,
    MANIFESTS,
    SEGMENTS,
    WORK,
    Header,
    Manifest,
    manifest_key,
    read_manifest,
    unreadable,
)
from latefleet.storage.checksums import DamagedFile
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

_MANIFEST_KEY = re.compile(MANIFESTS + r"/([0-9]{20})\.json")


def generations(location: str | Path | Store, first: int = 1) -> list[int]:
    """The generations that are kept, oldest first.

    It lists the folder rather than try each name, since NFS caches a missing name for a minute.
    """
    store = open_store(location)
    try:
        keys = store.keys(MANIFESTS, manifest_key(first - 1))
    except OSError as error:
        raise unreadable(store.location, error) from None
    return [int(match[1]) for match in map(_MANIFEST_KEY.fullmatch, keys) if match]


def read_header(store: Store, generation: int) -> Header | None:
    try:
        return Header.parse(generation, store.read(manifest_key(generation), _HEADER_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(store.location, error) from None


def descends(store: Store, later: Header, earlier: Header) -> bool:
    """Whether the manifests that are kept show that `later` is `earlier`, or follows from it."""
    while later.generation > earlier.generation + 1:
        parent = read_header(store, later.generation - 1)
        if parent is None or parent.checksum != later.parent:
            return False
        later = parent
    return earlier.checksum in (later.checksum, later.parent)


def find_generation(store: Store, wanted: int | None = None) -> int:
    """The newest generation, or `wanted` if the index has it."""
    committed, root = _unmixed_generations(store), store.location
    if wanted is None and committed:
        return committed[-1]
    if wanted is not None and wanted in committed:
        return wanted
    if committed:
        raise InvalidArgument(f"{root} has no generation {wanted}; its newest is {committed[-1]}")
    if is_building(store):
        raise InvalidArgument(
            f"the build of {root} has not finished; wait for it, or run it again to resume"
        )
    if store.list(CODEBOOKS) and store.list(SEGMENTS):
        raise DamagedFile(f"{root}/{manifest_key(wanted or 1)}", "is missing")
    raise InvalidArgument(f"there is no index at {root}; create one with `latefleet build`")


def _unmixed_generations(store: Store) -> list[int]:
    """The stored generations. Refuses a mix of manifests from two indexes, or from two forks.

    Otherwise the lower-numbered index would be ignored, and then deleted by clean-up. Only
    neighbours whose origins differ, or whose file times are out of order, are compared.
    """
    try:
        listed = store.list(MANIFESTS)
    except OSError as error:
        raise unreadable(store.location, error) from None
    matches = ((_MANIFEST_KEY.fullmatch(key), entry) for key, entry in sorted(listed.items()))
    times = {int(match[1]): entry.modified for match, entry in matches if match}
    first_own = _first_of_newest_origin(store, list(times))
    for low, high in pairwise(times):
        if (high == first_own or times[low] > times[high]) and _are_unrelated(store, low, high):
            raise DamagedIndex(
                f"{store.location} holds two indexes, as one was copied into the other: the "
                f"manifests of one end at number {low}, and the other's go on from {high}. To "
                f"keep the first, remove the files of {MANIFESTS}/ from {high} on; to keep the "
                f"other, those up to {low}. `latefleet switch --to` replaces an index safely"
            )
    return list(times)


def _are_unrelated(store: Store, low: int, high: int) -> bool:
    earlier, later = read_header(store, low), read_header(store, high)
    if not (earlier and later and earlier.checksum and later.checksum):
        return False  # just cleaned up, or damaged; reading it reports any damage
    if later.parent and high == low + 1:
        return later.parent != earlier.checksum
    if earlier.origin and later.origin and earlier.origin != later.origin:
        return True
    with suppress(DamagedIndex):  # reading it reports the damage
        first, second = read_manifest(store, low), read_manifest(store, high)
        return second.epoch <= low and second.codebook != first.codebook
    return False


def is_building(store: Store) -> bool:
    return store.exists(WORK) if store.is_local else bool(store.list(WORK))


def child_of(store: Store, parent: Header, manifest: Manifest) -> Manifest:
    """Gives `manifest` the number and header of the generation after `parent`."""
    origin = parent.origin
    if not origin:  # the parent was written before manifests recorded an origin
        origin = (read_header(store, 1) or parent).checksum
    return replace(
        manifest,
        generation=parent.generation + 1,
        origin=origin,
        parent=parent.checksum,
        committed=round(time.time(), 3),
        snapshot_of="",
    )


def commit(store: Store, manifest: Manifest, parent: Manifest | None = None) -> bool:
    """Stores `manifest` as a generation. Returns False if another writer took its number.

    It first checks that the new files exist. Clean-up removes manifests oldest first, so
    while the previous manifest exists, this number cannot have been used and then freed.
    """
    known = set(parent.paths) if parent else set()
    missing = [wal.path for wal in manifest.wal_files if wal.path not in known]
    missing = [key for key in missing if not store.exists(key)]
    for group in manifest.groups:
        if group.path not in known:
            missing += sorted(group.keyed_files().keys() - store.list(group.path).keys())
    if manifest.parent:
        before = read_header(store, manifest.generation - 1)
        if before is None or before.checksum != manifest.parent:
            raise overtaken(store)
    if missing:
        raise Unavailable(
            f"{store.location}/{missing[0]} was removed before its commit, and nothing was "
            "changed; try again"
        )
    return store.create(manifest_key(manifest.generation), manifest.content)


def _first_of_newest_origin(store: Store, stored: list[int]) -> int | None:
    """The first generation with the same origin as the newest, or None if the oldest has it too."""

    def origin(generation: int) -> str:
        return (read_header(store, generation) or Header(generation)).origin

    if len(stored) < 2 or origin(stored[0]) == (own := origin(stored[-1])):
        return None
    return stored[bisect_left(stored, True, hi=len(stored) - 1, key=lambda n: origin(n) == own)]


def overtaken(store: Store) -> Unavailable:
    return Unavailable(
        f"{store.location} was cleaned up or replaced while this writer stood still, and nothing "
        "was changed; try again"
    )
