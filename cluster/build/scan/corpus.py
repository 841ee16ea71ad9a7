"""A build's input, text or vectors, divided into pieces that tasks can read in parallel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus.documents import Columns, Row, read_source
from latefleet.corpus.files import File, Stamp, as_file, known_stamp, stamp_of
from latefleet.corpus.lines import Scan
from latefleet.corpus.records import is_divisible
from latefleet.corpus.sources import CorpusFile, find_sources
from latefleet.corpus.vectors import VectorsFolder, is_vectors_folder
from latefleet.storage.checksums import new_hash

PIECE_BYTES = 2**25
_FILE_BYTES = 2**14  # the cost of opening a file, as bytes of a piece


@dataclass(frozen=True, slots=True)
class FileRange:
    """A whole file, a range of its bytes, or a vectors folder."""

    source: CorpusFile
    stamp: Stamp
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.stamp.size if self.stop is None else self.stop) - self.start


@dataclass(frozen=True, slots=True)
class Piece:
    """What one task reads: several small files, or one range of a large file."""

    parts: tuple[FileRange, ...]
    columns: Columns
    folder: VectorsFolder | None = None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def name(self) -> str:
        """A hash that changes when any of the piece's files is modified."""
        parts = [(str(p.source.path), p.source.name, p.stamp, p.start, p.stop) for p in self.parts]
        return new_hash(ascii(parts).encode()).hexdigest()

    def rows(self, part: FileRange, scan: Scan) -> Iterator[Row]:
        if self.folder is None:
            return read_source(part.source, self.columns, scan)
        ids = enumerate(self.folder.ids(), 1)
        return (Row(Document(identifier), part.source.path, line) for line, identifier in ids)


class Corpus:
    def __init__(
        self,
        paths: Sequence[str | File],
        columns: Columns | None = None,
        skip_bad_rows: bool = False,
    ) -> None:
        self.name = ", ".join(map(str, paths))
        self.columns, self.skip_bad_rows = columns or Columns(), skip_bad_rows
        files = list(map(as_file, paths))
        try:
            self.folders = [VectorsFolder.open(f.absolute()) for f in files if is_vectors_folder(f)]
            if self.folders:
                self._check_folders(files)
                self.pieces = list(map(self._folder_piece, self.folders))
            else:
                self.pieces = list(self._text_pieces(find_sources(files)))
            self.versions = tuple(vectors_version(folder.path) for folder in self.folders)
        except OSError as error:
            raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}") from None
        self.bytes = sum(piece.size for piece in self.pieces)

    def rows(self) -> Iterator[Row]:
        for piece in self.pieces:
            for part in piece.parts:
                yield from piece.rows(part, Scan(start=part.start, stop=part.stop))

    def vector_inputs(self) -> Iterator[tuple[str, str]]:
        for folder, version in zip(self.folders, self.versions, strict=True):
            yield str(folder.path / "vectors.npy"), version
            yield str(folder.path / "lengths.npy"), new_hash(folder.offsets.data).hexdigest()

    def check_vectors_unchanged(self) -> None:
        for folder, version in zip(self.folders, self.versions, strict=True):
            check_vectors(folder.path, version)

    def _check_folders(self, files: list[File]) -> None:
        if others := [file for file in files if not is_vectors_folder(file)]:
            find_sources(others)  # refuses a wrong name
            raise InvalidArgument(
                f"{self.folders[0].path} is a vectors folder, which cannot be mixed with text in "
                "one build; give only vectors folders or only text"
            )
        if self.columns != Columns():
            raise InvalidArgument(
                f"{self.folders[0].path} is a vectors folder, which has no columns to name"
            )
        for first, other in zip(self.folders, self.folders[1:], strict=False):
            if first.dim != other.dim:
                raise InvalidArgument(
                    f"{first.path} has vectors of dimension {first.dim} and {other.path} of "
                    f"{other.dim}; an index has one dimension"
                )

    def _folder_piece(self, folder: VectorsFolder) -> Piece:
        files = [folder.path / "lengths.npy", folder.path / "ids.txt"]
        stamps = [stamp_of(file) for file in files if file.is_file()]
        stamp = Stamp(sum(each.size for each in stamps), str(stamps))
        return Piece((FileRange(CorpusFile(folder.path, ""), stamp),), self.columns, folder)

    def _text_pieces(self, sources: list[CorpusFile]) -> Iterator[Piece]:
        parts: list[FileRange] = []
        size = 0
        for part in (part for source in sources for part in _parts(source)):
            if parts and size + part.size > PIECE_BYTES:
                yield Piece(tuple(parts), self.columns)
                parts, size = [], 0
            parts.append(part)
            size += part.size + _FILE_BYTES
        yield Piece(tuple(parts), self.columns)


def vectors_version(folder: File) -> str:
    """The size and version of vectors.npy, since hashing so large a file would be slow."""
    stamp = stamp_of(folder / "vectors.npy")
    return f"{stamp.size}:{stamp.version}"


def check_vectors(folder: File, version: str) -> None:
    if vectors_version(folder) != version:
        raise changed(folder / "vectors.npy")


def _parts(source: CorpusFile) -> list[FileRange]:
    source = CorpusFile(source.path.absolute(), source.name)  # workers have another working folder
    stamp = known_stamp(source.path)
    if stamp.size <= PIECE_BYTES or not is_divisible(source.path):
        return [FileRange(source, stamp)]
    starts = range(0, stamp.size, PIECE_BYTES)
    return [FileRange(source, stamp, at, min(at + PIECE_BYTES, stamp.size)) for at in starts]


def changed(path: object) -> InvalidArgument:
    return InvalidArgument(f"{path} changed during the build; build again once it is complete")
