"""A corpus in files: ranges of text files, or vectors folders."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.documents import Columns, Row, read_folder, read_source
from latefleet.corpus.files import File, Stamp, known_stamp, open_array, stamp_of
from latefleet.corpus.lines import BadRow, Scan, describe_line
from latefleet.corpus.sources import CorpusFile
from latefleet.corpus.vectors import VectorsFolder


@dataclass(frozen=True, slots=True)
class FileRange:
    """A whole file, or a range of its bytes."""

    source: CorpusFile
    columns: Columns
    with_vectors: bool
    stamp: Stamp
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.stamp.size if self.stop is None else self.stop) - self.start

    @property
    def label(self) -> str:
        return str(self.source.path)

    @property
    def identity(self) -> object:
        return self.label, self.source.name, self.stamp, self.start, self.stop

    def is_visible(self) -> bool:
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            return known_stamp(self.source.path)[:2] == self.stamp[:2]
        return False

    def rows(self, scan: Scan) -> Iterator[Row]:
        return read_source(self.source, self.columns, scan, self.with_vectors)

    def lengths(self) -> None:
        return None

    def check_read(self, documents: int, lengths: np.ndarray | None) -> None:
        if stamp_of(self.source.path)[:2] != self.stamp[:2]:
            raise _changed(self.source.path)

    def place(self, above: int, line: int) -> str:
        return describe_line(self.source.path, above + line)

    def bad_row(self, above: int, line: int, cause: str) -> BadRow:
        return BadRow(self.source.path, above + line, cause)


@dataclass(frozen=True, slots=True)
class FolderPart:
    """The documents of a vectors folder."""

    folder: VectorsFolder
    columns: Columns
    with_vectors: bool  # in the rows, because they cannot be compressed as they are stored
    stamps: tuple[Stamp, ...]
    start = 0
    stop = None

    @classmethod
    def of(cls, folder: VectorsFolder, columns: Columns, with_vectors: bool) -> Self:
        files = [*folder.files, *[folder.path / "vectors.npy"] * with_vectors]
        return cls(folder, columns, with_vectors, tuple(map(stamp_of, files)))

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.stamps)

    @property
    def label(self) -> str:
        return str(self.folder.path)

    @property
    def identity(self) -> object:
        return self.label, self.stamps

    def is_visible(self) -> bool:
        return True

    def rows(self, scan: Scan) -> Iterator[Row]:
        rows = read_folder(self.folder, self.columns, self.with_vectors)
        return (Row(row.document, row.path, number) for number, row in enumerate(rows, 1))

    def lengths(self) -> np.ndarray | None:
        return None if self.with_vectors else np.diff(self.folder.offsets)

    def check_read(self, documents: int, lengths: np.ndarray | None) -> None:
        if self.of(self.folder, self.columns, self.with_vectors).stamps != self.stamps:
            raise _changed(self.folder.path)

    def place(self, above: int, line: int) -> str:
        return self.folder.place(line)

    def bad_row(self, above: int, line: int, cause: str) -> BadRow:
        return BadRow(self.folder.path, line, cause)


@dataclass(frozen=True, slots=True)
class FolderVectors:
    files: tuple[File, ...]  # each folder's vectors.npy
    versions: tuple[str, ...]  # of those when the build was planned
    is_stored = True

    @classmethod
    def of(cls, folders: Iterable[VectorsFolder]) -> Self:
        files = tuple(folder.path / "vectors.npy" for folder in folders)
        return cls(files, tuple(map(_version, files)))

    def label(self, part: int) -> str:
        return str(self.files[part])

    def read(self, part: int, ranges: Iterable[slice]) -> Iterator[np.ndarray]:
        self._check(part)
        try:
            for rows in ranges:  # each maps the file again, so that its pages leave this process
                yield np.ascontiguousarray(open_array(self.files[part])[rows])
                self._check(part)  # before the caller saves anything
        except ValueError:  # perhaps the file is being rewritten, which has a clearer error
            self._check(part)
            raise

    def check_unchanged(self) -> None:
        for part in range(len(self.files)):
            self._check(part)

    def _check(self, part: int) -> None:
        if _version(self.files[part]) != self.versions[part]:
            raise _changed(self.files[part])


def _version(file: File) -> str:
    """The size and version of vectors.npy, since hashing so large a file would be slow."""
    stamp = stamp_of(file)
    return f"{stamp.size}:{stamp.version}"


def _changed(path: object) -> InvalidArgument:
    return InvalidArgument(f"{path} changed during the build; build again once it is complete")
