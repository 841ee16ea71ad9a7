"""Hashes every stored byte of an index."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from latefleet.errors import DamagedIndex
from latefleet.index.checksums import FileRecord, check_content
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
    on_progress: Callable[[int, int], None] = lambda done, total: None,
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
        except DamagedIndex as error:
            damaged[path.relative_to(root).as_posix()] = str(error)
    done, total = 0, sum(record.size for record in files.values())
    for path, record in files.items():
        try:
            check_content(path, record)
        except DamagedIndex as error:
            damaged[path.relative_to(root).as_posix()] = str(error)
        done += record.size
        on_progress(done, total)
    return Verification(checked, len(files) + len(checked), total + manifest_bytes, damaged)
