"""Checks stored files against their records, and remembers on this node which ones passed."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from latefleet.api.errors import DamagedIndex, Unavailable
from latefleet.storage.store import Store

new_hash: Callable[..., Any] = xxhash.xxh3_128

BLOCK_BYTES = 2**23  # a larger file also has a checksum for each block, and can be read in part
_BLOCK_DIGITS = 16
# Hashing a smaller file is about as quick as looking it up.
MIN_REMEMBERED_BYTES = 2**20
# File times are coarse: a second write within one tick of the first would leave no sign.
SETTLED_NS = 2 * 10**9


def json_digest(value: Any, characters: int = 32) -> str:
    return new_hash(json.dumps(value).encode()).hexdigest()[:characters]


@dataclass(frozen=True, slots=True)
class FileRecord:
    size: int
    checksum: str
    blocks: str = ""  # the blocks' checksums, joined; without them the file counts as one block

    @classmethod
    def of(cls, content: bytes) -> "FileRecord":
        return cls(len(content), new_hash(content).hexdigest())

    @property
    def block_numbers(self) -> range:
        return range(max(1, len(self.blocks) // _BLOCK_DIGITS))

    def matches(self, block: int, pieces: Iterable[bytes]) -> bool:
        digest = xxhash.xxh3_64()
        for piece in pieces:
            digest.update(piece)
        return self.blocks.startswith(digest.hexdigest(), block * _BLOCK_DIGITS)


class FileHasher:
    """Makes the record of a file that is written in pieces."""

    def __init__(self) -> None:
        self._size, self._whole = 0, new_hash()
        self._blocks: list[xxhash.xxh3_64] = []

    def update(self, piece: memoryview) -> None:
        self._whole.update(piece)
        while piece:
            if (room := BLOCK_BYTES - self._size % BLOCK_BYTES) == BLOCK_BYTES:
                self._blocks.append(xxhash.xxh3_64())
            self._blocks[-1].update(piece[:room])
            self._size, piece = self._size + min(room, len(piece)), piece[room:]

    def record(self) -> FileRecord:
        blocks = [block.hexdigest() for block in self._blocks if self._size > BLOCK_BYTES]
        return FileRecord(self._size, self._whole.hexdigest(), "".join(blocks))


class DamagedFile(DamagedIndex):
    def __init__(self, path: Path | str, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path} {self.fault}; restore it from a copy, or build the index again"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A missing file means damage. Other failures, such as a lost mount, may be temporary."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedFile(path, "is missing") from None
    except OSError as error:
        raise Unavailable(f"{path} cannot be read ({error.strerror})") from None


def check_size(path: Path, record: FileRecord) -> os.stat_result:
    with reading(path):
        status = path.stat()
    if status.st_size != record.size:
        raise DamagedFile(path, f"has {status.st_size:,} bytes, not the {record.size:,} recorded")
    return status


def check_content(path: Path, record: FileRecord) -> None:
    check_size(path, record)
    with reading(path), path.open("rb") as file:
        checksum = hashlib.file_digest(file, new_hash).hexdigest()
    if checksum != record.checksum:
        raise DamagedFile(path, "does not match its checksum")


def checked_file(store: Store, key: str, record: FileRecord, afresh: bool = False) -> Path:
    """Returns a verified local copy. Unless `afresh`, an earlier check on this node is trusted."""
    check = check_content if afresh else check_content_once
    cached = store.folder / key
    if store.is_local:
        check(cached, record)
        return cached
    with suppress(DamagedFile, Unavailable):
        if not afresh:
            check(cached, record)
            return cached
    with downloading(store, key):
        check(store.fetch(key), record)
    return cached


@contextmanager
def borrowed_file(
    store: Store, key: str, record: FileRecord, afresh: bool = False
) -> Iterator[Path]:
    """Like `checked_file`, but adds nothing to the cache, which may be smaller than the index."""
    was_cached = store.is_local or (store.folder / key).exists()
    try:
        yield checked_file(store, key, record, afresh)
    finally:
        if not was_cached:
            (store.folder / key).unlink(missing_ok=True)


@contextmanager
def downloading(store: Store, key: str) -> Iterator[None]:
    """Reports a fault by the object's URL, rather than by the path of this node's copy."""
    url = f"{store.location}/{key}"
    try:
        yield
    except FileNotFoundError:
        raise DamagedFile(url, "is missing") from None
    except DamagedFile as error:
        raise DamagedFile(url, error.fault) from None
    except OSError as error:
        raise Unavailable(f"cannot copy {url} to {store.folder}: {error.strerror}") from None


def check_content_once(path: Path, record: FileRecord) -> None:
    """Like `check_content`, unless this node has hashed the file and it is untouched since."""
    memo = Memo(path, record, check_size(path, record))
    if not memo.passed().issuperset(record.block_numbers):
        check_content(path, record)
        memo.add(record.block_numbers)


class Memo:
    """The blocks of a file that passed on this node, while the file has had this `status`.

    It only saves time, so a cache folder that cannot be used is no error.
    """

    def __init__(self, path: Path, record: FileRecord, status: os.stat_result) -> None:
        self._file: Path | None = None
        is_settled = time.time_ns() - status.st_ctime_ns >= SETTLED_NS
        if record.size >= MIN_REMEMBERED_BYTES and is_settled:
            key = new_hash(os.fsencode(path.resolve())).hexdigest()
            self._file = platformdirs.user_cache_path("latefleet") / "verified" / key
        times = status.st_mtime_ns, status.st_ctime_ns
        self._stamp = [record.checksum, record.size, *times, status.st_ino]

    def passed(self) -> set[int]:
        with suppress(OSError, ValueError):
            if self._file:
                stamp, blocks = json.loads(self._file.read_bytes())
                return set(blocks) if stamp == self._stamp else set()
        return set()

    def add(self, blocks: Iterable[int]) -> None:
        with suppress(OSError):
            if self._file:
                content = json.dumps([self._stamp, sorted(self.passed().union(blocks))])
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(content)
