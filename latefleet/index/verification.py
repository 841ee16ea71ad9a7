"""Hashes every stored byte of an index."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from latefleet.index.history import find_generation, generations
from latefleet.index.leases import Lease
from latefleet.index.manifest import manifest_key, read_manifest
from latefleet.storage.checksums import DamagedFile, FileRecord, checked_file
from latefleet.storage.locations import open_store


@dataclass(frozen=True, slots=True)
class Verification:
    generations: list[int]
    files: int
    bytes: int
    damaged: dict[str, str]  # path within the index, and what is wrong with it


def verify_index(
    location: str | Path,
    generation: int | None = None,
    on_hashed: Callable[[int], None] = lambda size: None,
) -> Verification:
    """Check one generation, or all that are kept, going on past damage to find the rest."""
    store = open_store(location)
    found = find_generation(store, generation)
    checked = generations(store) if generation is None else [found]
    damaged: dict[str, str] = {}
    files: dict[str, FileRecord] = {}
    manifest_bytes, copies = 0, set()

    def note(key: str, number: int) -> None:
        nonlocal manifest_bytes
        try:
            manifest = read_manifest(store, number, key)
        except DamagedFile as error:
            damaged[key] = error.fault
            return
        files.update(manifest.files())
        manifest_bytes += len(manifest.content) * (key not in copies)
        if (previous := manifest.previous) and previous.path not in copies:
            copies.add(previous.path)
            note(previous.path, previous.generation)

    with Lease(store, checked[0]) as lease:
        lease.renew()
        for number in checked:
            note(manifest_key(number), number)
        for key, record in files.items():
            was_cached = store.is_local or (store.folder / key).exists()
            try:
                checked_file(store, key, record, afresh=True)
            except DamagedFile as error:
                damaged[key] = error.fault
            if not was_cached:  # an index may be far larger than this node's disk
                (store.folder / key).unlink(missing_ok=True)
            on_hashed(record.size)
    total = sum(record.size for record in files.values())
    return Verification(checked, len(files) + len(checked), total + manifest_bytes, damaged)
