"""Copies one generation of a live index, as an index of its own."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

from latefleet.api.errors import DamagedIndex, InvalidArgument, Unavailable
from latefleet.index.history import commit, find_generation, generations, read_header
from latefleet.index.leases import Lease, staging_folder
from latefleet.index.manifest import FOLDERS, Manifest, read_manifest
from latefleet.index.updates.cleanup import clean_up
from latefleet.index.updates.commits import explaining_os_errors
from latefleet.storage.checksums import FileRecord, borrowed_file, check_content_once
from latefleet.storage.durable import sync
from latefleet.storage.locations import open_store
from latefleet.storage.mapping import in_parallel
from latefleet.storage.store import Store

_ATTEMPTS = 5


@dataclass(frozen=True, slots=True)
class Snapshot:
    generation: int
    documents: int
    bytes: int
    copied_bytes: int  # the rest were there already


def snapshot(
    index: str | Path, destination: str | Path, on_copied: Callable[[int], None] = lambda size: None
) -> Snapshot:
    """Copies the newest generation. Of an earlier snapshot there, it keeps what is still sound."""
    source, target, sizes = open_store(index), open_store(destination), []
    if f"{target.location}/".startswith(f"{source.location}/"):
        raise InvalidArgument(f"{target.location} is within the index; name a place outside it")

    def note(size: int) -> None:
        sizes.append(size)
        on_copied(size)

    for _ in range(_ATTEMPTS):
        generation = find_generation(source)
        try:
            with Lease(source, generation), explaining_os_errors(target.location):
                copy = _copy(source, read_manifest(source, generation), target, note)
            return Snapshot(generation, copy.documents, copy.size(), sum(sizes))
        except (DamagedIndex, Unavailable):  # either, if clean-up removes a file that is being read
            if read_header(source, generation):
                raise
    raise Unavailable(
        f"{source.location} was cleaned up faster than it could be copied; give this command the "
        "right to write there, so that it can take a lease"
    )


def _copy(source: Store, own: Manifest, target: Store, note: Callable[[int], None]) -> Manifest:
    copy = _as_copy(source, own)
    earlier = _earlier_snapshot(target, copy)
    stored = {key: entry.size for key, entry in target.list().items()}

    def bring(key: str, record: FileRecord) -> None:
        with suppress(DamagedIndex):
            if stored.get(key) == record.size:
                return check_content_once(target.folder / key, record) if target.is_local else None
        with borrowed_file(source, key, record) as path:
            if not target.is_local:
                target.put(key, path)
            else:  # a link would share the index's bytes, and so any damage to them
                sync(duplicate := shutil.copyfile(path, staging / uuid4().hex))
                target.put(key, duplicate)
        return note(record.size)

    with staging_folder(target, earlier) as staging:
        in_parallel(lambda each: bring(*each), copy.files().items())
        if earlier != copy.generation and not commit(target, copy):
            raise Unavailable(f"another snapshot was made in {target.location} just then")
    clean_up(target)
    return copy


def _as_copy(source: Store, own: Manifest) -> Manifest:
    """It keeps its number, but has no parent and nothing to switch back to."""
    if own.generation == 1:  # whose checksum is the index's identity
        return own
    origin = own.origin or (read_header(source, 1) or own.header).checksum
    copy = replace(own, origin=origin, parent="", committed=round(time.time(), 3), reserved=0.0)
    return replace(copy, catalog=None, previous=None, snapshot_of=own.header.checksum)


def _earlier_snapshot(target: Store, copy: Manifest) -> int:
    """The generation that `target` holds, or 0. Refuses a place where anything could be lost."""
    place = target.location
    if not generations(target):
        if target.is_local and target.folder.is_file():
            raise InvalidArgument(f"{place} is a file; name a new or empty folder")
        names = {key.partition("/")[0] for key in target.list()} - {*FOLDERS, "lost+found"}
        if others := sorted(name for name in names if not name.startswith(".")):
            raise InvalidArgument(
                f"{place} holds other files, such as {others[0]!r}; name a new or empty folder"
            )
        return 0
    held = read_manifest(target, find_generation(target))
    if held.header.origin != copy.header.origin:
        fault = "holds another index"
    elif held.generation > 1 and not held.snapshot_of:
        fault = "has been written to, and is no longer only a snapshot"
    elif held.generation >= copy.generation and held.snapshot_of != copy.snapshot_of:
        fault = f"holds a generation {held.generation} that the index has not had, or has lost"
    else:
        return held.generation
    raise InvalidArgument(f"{place} {fault}; name a new or empty place for this snapshot")
