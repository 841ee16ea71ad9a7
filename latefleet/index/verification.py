"""Looks for damage in an index: quickly, or in every stored byte."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from latefleet.index.history import find_generation, generations
from latefleet.index.leases import Lease
from latefleet.index.manifest import Manifest, manifest_key, read_manifest
from latefleet.storage.checksums import DamagedFile, FileRecord, borrowed_file
from latefleet.storage.locations import open_store
from latefleet.storage.mapping import in_parallel
from latefleet.storage.store import Store

_QUICK_BYTES = {True: 2**30, False: 2**26}  # about a second's worth, by whether it is a folder


@dataclass(frozen=True, slots=True)
class Verification:
    generations: list[int]
    files: int
    bytes: int
    damaged: dict[str, str]  # path within the index, and what is wrong with it


def check_quickly(store: Store, manifest: Manifest) -> None:
    """Checks that every file has its size, and hashes the smallest ones. Raises DamagedFile."""
    files, stored = sorted(manifest.files().items(), key=lambda each: each[1].size), store.list()
    for key, record in files:
        if key not in stored or stored[key].size != record.size:
            fault = f"lacks its recorded size of {record.size:,}" if key in stored else "is missing"
            raise DamagedFile(f"{store.location}/{key}", fault)

    def check(key: str, record: FileRecord) -> None:
        with borrowed_file(store, key, record, afresh=not store.is_local):
            pass

    totals = accumulate(record.size for _, record in files)
    count = sum(total <= _QUICK_BYTES[store.is_local] for total in totals)
    in_parallel(lambda each: check(*each), files[:count])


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
            try:
                with borrowed_file(store, key, record, afresh=True):
                    pass
            except DamagedFile as error:
                damaged[key] = error.fault
            on_hashed(record.size)
    total = sum(record.size for record in files.values())
    return Verification(checked, len(files) + len(checked), total + manifest_bytes, damaged)
