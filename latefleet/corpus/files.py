"""Input files, on a disk or in object storage, where they are read by ranges and never copied."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from latefleet.api.errors import Unavailable
from latefleet.storage.locations import check_url, is_url

_BLOCK_BYTES = 2**22


class Stamp(NamedTuple):
    size: int
    version: str  # the modification time or the ETag
    touched: int = 0  # a local file's ctime, which changes even if its mtime is restored


@dataclass(frozen=True, order=True)
class Remote:
    """An object or a prefix, with the methods of Path that readers use."""

    bucket: str  # such as s3://name
    key: str
    listed: Stamp | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.bucket, f"{self.key}/{name}".lstrip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Remote":
        return Remote(self.bucket, self.key.rpartition("/")[0])

    def relative_to(self, folder: Any) -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(folder.key)

    def absolute(self) -> "Remote":
        return self

    resolve = absolute

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.key and stamp_of(self))
        return False

    def walk(self) -> list["Remote"]:
        found = self.ask(lambda client: client.list(self.key or None).collect())
        # Consoles and Hadoop keep an empty object for a folder, and its last slash is not listed.
        folders = {self.key, *(str(up) for e in found for up in PurePosixPath(e["path"]).parents)}
        files = (each for each in found if each["size"] or each["path"] not in folders)
        return [Remote(self.bucket, each["path"], _stamp(each)) for each in files]

    def open(self, mode: str) -> IO[bytes]:
        return io.BufferedReader(_Stream(self))

    def read(self, start: int, stop: int) -> Any:
        """A buffer of these bytes."""
        if start >= stop:
            return b""
        return self.ask(lambda client: client.get_range(self.key, start=start, end=stop))

    def ask(self, request: Callable[[Any], Any]) -> Any:
        """Makes a storage request. An outage is Unavailable, since OSError means bad input."""
        from latefleet.storage.bucket import Bucket, StorageFault

        try:
            return Bucket(self.bucket).ask(self.key, request)
        except StorageFault as fault:
            if "status code: 416" in str(fault):  # the object ends before the range starts
                raise
            raise Unavailable(f"cannot read {fault}") from None


File = Path | Remote


def as_file(location: str | File) -> File:
    if isinstance(location, Remote):
        return location
    if not is_url(location):
        return Path(location)
    scheme, _, rest = check_url(str(location)).partition("://")
    bucket, _, key = rest.partition("/")
    return Remote(f"{scheme}://{bucket}", key)


def format_of(path: File) -> str:
    """The suffix that names a file's format, in lower case, looking through gzip."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stamp_of(file: File) -> Stamp:
    if isinstance(file, Path):
        status = file.stat()
        return Stamp(status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)
    return _stamp(file.ask(lambda client: client.head(file.key)))


def known_stamp(file: File) -> Stamp:
    """The stamp from the listing that found the file, if any, which saves a request."""
    return file.listed if isinstance(file, Remote) and file.listed else stamp_of(file)


def _stamp(described: dict[str, Any]) -> Stamp:
    return Stamp(described["size"], (described["e_tag"] or "").strip('"'))


def open_array(file: File) -> Any:
    """A .npy file, read-only. Of one in object storage, only slices of rows can be taken."""
    if isinstance(file, Path):
        return npy.open_memmap(file, mode="r")
    return _RemoteArray(file)


class _RemoteArray:
    def __init__(self, file: Remote) -> None:
        head = io.BytesIO(file.read(0, 2**14))
        is_old = npy.read_magic(head) == (1, 0)
        read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, by_column, self.dtype = read(head)
        self.ndim, self._file, self._start = len(self.shape), file, head.tell()
        self._row_bytes = self.dtype.itemsize * int(np.prod(self.shape[1:]))
        if by_column or self.dtype.hasobject or not self.shape:
            raise ValueError("in object storage, it must be rows of numbers in C order")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, last, _ = rows.indices(len(self))
        content = self._file.read(*(self._start + at * self._row_bytes for at in (first, last)))
        if len(content) != (last - first) * self._row_bytes:
            raise ValueError("the file is shorter than its header says")
        return np.frombuffer(content, self.dtype).reshape(last - first, *self.shape[1:])


class _Stream(io.RawIOBase):
    """Buffers large blocks itself, or each small read of text would become a request."""

    def __init__(self, file: Remote) -> None:
        self._file, self._size = file, known_stamp(file).size
        self._position = self._block_start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        if not 0 <= start - self._block_start < len(self._block):
            self._block = memoryview(self._file.read(start, min(start + _BLOCK_BYTES, self._size)))
            self._block_start = start
        content = self._block[start - self._block_start :][: len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
