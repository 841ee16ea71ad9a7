"""Hashes every stored byte of an index."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from latefleet.index.checksums import DamagedFile, FileRecord, check_content
from latefleet.index.manifest import (
    find_generation,
    generations,
    index_root,
    manifest_path,
    read_manifest,
)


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
    root = index_root(location)
    found = find_generation(root, generation)
    checked = generations(root) if generation is None else [found]
    damaged: dict[str, str] = {}
    files: dict[Path, FileRecord] = {}
    manifest_bytes = 0
    for number in checked:
        path = manifest_path(root, number)
        try:
            files |= read_manifest(root, number).located_files(root)
            manifest_bytes += path.stat().st_size
        except DamagedFile as error:
            damaged[path.relative_to(root).as_posix()] = error.fault
    for path, record in files.items():
        try:
            check_content(path, record)
        except DamagedFile as error:
            damaged[path.relative_to(root).as_posix()] = error.fault
        on_hashed(record.size)
    total = sum(record.size for record in files.values())
    return Verification(checked, len(files) + len(checked), total + manifest_bytes, damaged)
