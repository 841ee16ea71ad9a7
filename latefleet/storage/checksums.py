"""Checks stored files against their records, and remembers on this node which ones passed."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from latefleet.api.errors import DamagedIndex, Unavailable
from latefleet.storage.store import Store

new_hash: Callable[..., Any] = xxhash.xxh3_128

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

    @classmethod
    def of(cls, content: bytes) -> "FileRecord":
        return cls(len(content), new_hash(content).hexdigest())


class DamagedFile(DamagedIndex):
    def __init__(self, path: Path | str, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path} {self.fault}; restore it from a copy, or build the index again"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A missing file means damage. Other failures, such as a lost mount, may be temporary."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedFile(path, "is missing") from None
    except OSError as error:
        raise Unavailable(f"{path} cannot be read ({error.strerror})") from None


def check_size(path: Path, record: FileRecord) -> os.stat_result:
    with _reading(path):
        status = path.stat()
    if status.st_size != record.size:
        raise DamagedFile(path, f"has {status.st_size:,} bytes, not the {record.size:,} recorded")
    return status


def check_content(path: Path, record: FileRecord) -> None:
    check_size(path, record)
    with _reading(path), path.open("rb") as file:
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
    url = f"{store.location}/{key}"
    try:
        check(store.fetch(key), record)
    except FileNotFoundError:
        raise DamagedFile(url, "is missing") from None
    except DamagedFile as error:
        raise DamagedFile(url, error.fault) from None
    except OSError as error:
        raise Unavailable(f"cannot copy {url} to {store.folder}: {error.strerror}") from None
    return cached


def check_content_once(path: Path, record: FileRecord) -> None:
    """Like `check_content`, unless this node has hashed the file and it is untouched since."""
    status = check_size(path, record)
    if record.size < MIN_REMEMBERED_BYTES or time.time_ns() - status.st_ctime_ns < SETTLED_NS:
        check_content(path, record)
        return
    key = new_hash(os.fsencode(path.resolve())).hexdigest()
    memo = platformdirs.user_cache_path("latefleet") / "verified" / key
    state = (record.checksum, record.size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    stamp = repr(state).encode()
    # The memo only saves time, so a cache folder that cannot be used is no error.
    with suppress(OSError):
        if memo.read_bytes() == stamp:
            return
    check_content(path, record)
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(stamp)
