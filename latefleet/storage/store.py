"""Where an index lives: a folder, or a prefix in object storage. Failures are OSError."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol


class KeyInfo(NamedTuple):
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

    def list(self, prefix: str = "") -> dict[str, KeyInfo]:
        """Every key below the folder `prefix`."""

    def keys(self, prefix: str, after: str = "") -> Sequence[str]:
        """The keys directly in the folder `prefix` that sort after `after`, in order."""

    def exists(self, key: str) -> bool: ...

    def read(self, key: str, limit: int | None = None, start: int = 0) -> bytes:
        """The key's content, or at most `limit` bytes of it from `start`."""

    def write(self, key: str, content: bytes) -> None: ...

    def create(self, key: str, content: bytes) -> bool:
        """Writes only if the key does not exist. Of two racing callers, exactly one gets True."""

    def put(self, key: str, source: Path) -> None:
        """Stores a local file that is synced, and will not change."""

    def fetch(self, key: str) -> Path:
        """Copies the key into `folder` atomically, since others may be reading an older copy."""

    def delete(self, keys: Iterable[str]) -> None:
        """Missing keys are ignored."""

    def delete_tree(self, prefix: str) -> None: ...
