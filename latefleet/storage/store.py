"""Where an index lives: a folder, or a prefix in object storage. Failures are OSError."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from latefleet.api.errors import InvalidArgument
from latefleet.storage.durable import make_folders, replacing, sync, temporary_beside


class Entry(NamedTuple):
    size: int
    modified: float  # seconds, by the storage's own clock


class Store(Protocol):
    """Keys are relative paths. A key appears only once its content is whole and durable."""

    is_local: ClassVar[bool]

    @property
    def location(self) -> str: ...

    @property
    def folder(self) -> Path:
        """Where files are mapped from: the index itself, or this node's cache of it."""

    def list(self, prefix: str = "") -> dict[str, Entry]:
        """Every key below the folder `prefix`."""

    def keys(self, prefix: str, after: str = "") -> Sequence[str]:
        """Those directly in the folder `prefix` that sort after `after`, in order."""

    def exists(self, key: str) -> bool: ...

    def read(self, key: str, limit: int | None = None) -> bytes:
        """All of it, or its first `limit` bytes."""

    def write(self, key: str, content: bytes) -> None: ...

    def create(self, key: str, content: bytes) -> bool:
        """Writes only if the key is free. Of two callers, one is told True."""

    def put(self, key: str, source: Path) -> None:
        """Stores a local file that is synced, and will not change."""

    def fetch(self, key: str) -> Path:
        """Puts a copy in `folder`, at once and over any other, which others may be reading."""

    def delete(self, keys: Iterable[str]) -> None:
        """Those that are absent are passed over."""

    def delete_tree(self, prefix: str) -> None: ...


def is_url(location: str | Path) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", str(location)))


def check_url(url: str) -> str:
    """Returns it with no slash at the end. A refusal never repeats what may be a secret."""
    scheme, _, rest = url.partition("://")
    bucket, *folders = rest.rstrip("/").split("/")
    if scheme not in ("s3", "gs", "az"):
        raise InvalidArgument(f"{scheme}://... is not a URL of s3://, gs:// or az:// storage")
    if ":" in bucket or re.search(r"\?[\w-]+=", rest):
        raise InvalidArgument(
            f"write the URL as {scheme}://BUCKET/PATH; credentials and the server's address go in "
            "the environment"
        )
    if not re.fullmatch(r"[\w.@-]+", bucket) or {"", ".", ".."}.intersection(folders):
        raise InvalidArgument(f"{url!r} must be {scheme}://BUCKET/PATH, with no '//', '.' or '..'")
    return url.rstrip("/")


def open_store(location: "str | Path | Store") -> Store:
    if not isinstance(location, str | os.PathLike):
        return location
    if not is_url(location):
        return Folder(Path(location).absolute())
    from latefleet.storage.bucket import Bucket

    return Bucket(check_url(str(location)))


@dataclass(frozen=True)
class Folder:
    folder: Path
    is_local: ClassVar[bool] = True

    @property
    def location(self) -> str:
        return str(self.folder)

    def list(self, prefix: str = "") -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(self.folder / prefix):
                key = f"{prefix.rstrip('/')}/{entry.name}".lstrip("/")
                with suppress(FileNotFoundError):  # it has just been deleted
                    if entry.is_dir():
                        found |= self.list(key)
                    else:  # the change time is when it was linked here
                        found[key] = Entry(entry.stat().st_size, entry.stat().st_ctime)
        return found

    def keys(self, prefix: str, after: str = "") -> Sequence[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            first = after.removeprefix(f"{prefix}/")
            names = sorted(name for name in os.listdir(self.folder / prefix) if name > first)
            return [f"{prefix}/{name}" for name in names]
        return []

    def exists(self, key: str) -> bool:
        return (self.folder / key).exists()

    def read(self, key: str, limit: int | None = None) -> bytes:
        with (self.folder / key).open("rb") as file:
            return file.read(limit)

    def write(self, key: str, content: bytes) -> None:
        with replacing(self._prepared(key)) as file:
            file.write(content)

    def create(self, key: str, content: bytes) -> bool:
        target = self._prepared(key)
        draft = temporary_beside(target)
        try:
            draft.write_bytes(content)
            sync(draft)
            os.link(draft, target)  # unlike a rename, a link never replaces a file
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        sync(target.parent)
        return True

    def put(self, key: str, source: Path) -> None:
        target = self._prepared(key)
        if source.stat().st_dev != target.parent.stat().st_dev:
            with source.open("rb") as content, replacing(target) as file:
                shutil.copyfileobj(content, file)
            return
        link = temporary_beside(target)
        os.link(source, link)
        link.replace(target)
        link.unlink(missing_ok=True)  # a rename between two links to one file does nothing
        sync(target.parent)

    def fetch(self, key: str) -> Path:
        return self.folder / key

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self.folder / key).unlink(missing_ok=True)

    def delete_tree(self, prefix: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder / prefix)

    def _prepared(self, key: str) -> Path:
        make_folders((self.folder / key).parent)
        return self.folder / key
