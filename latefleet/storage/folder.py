"""An index in a folder."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from latefleet.storage.durable import make_folders, replacing, sync, temporary_beside
from latefleet.storage.store import KeyInfo


@dataclass(frozen=True)
class Folder:
    folder: Path
    is_local: ClassVar[bool] = True

    @property
    def location(self) -> str:
        return str(self.folder)

    def list(self, prefix: str = "") -> dict[str, KeyInfo]:
        found: dict[str, KeyInfo] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(self.folder / prefix):
                key = f"{prefix.rstrip('/')}/{entry.name}".lstrip("/")
                with suppress(FileNotFoundError):  # it has just been deleted
                    if entry.is_dir():
                        found |= self.list(key)
                    else:  # the change time is when it was linked here
                        found[key] = KeyInfo(entry.stat().st_size, entry.stat().st_ctime)
        return found

    def keys(self, prefix: str, after: str = "") -> Sequence[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            first = after.removeprefix(f"{prefix}/")
            names = sorted(name for name in os.listdir(self.folder / prefix) if name > first)
            return [f"{prefix}/{name}" for name in names]
        return []

    def exists(self, key: str) -> bool:
        return (self.folder / key).exists()

    def read(self, key: str, limit: int | None = None, start: int = 0) -> bytes:
        with (self.folder / key).open("rb") as file:
            file.seek(start)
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
