"""A build's input, text or vectors, divided into pieces that tasks can read in parallel."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

import numpy as np

from cluster.build.sources.files import FileRange, FolderPart, FolderVectors
from cluster.build.sources.stream import (
    Stream,
    StreamPart,
    StreamVectors,
    VectorStream,
    check_stream,
)
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.documents import Columns, Row, given_dim
from latefleet.corpus.files import File, as_file, known_stamp
from latefleet.corpus.lines import BadRow, Scan
from latefleet.corpus.records import is_divisible
from latefleet.corpus.sources import CorpusFile, find_sources
from latefleet.corpus.vectors import VectorsFolder, is_vectors_folder
from latefleet.storage.checksums import new_hash

PIECE_BYTES = 2**25
_FILE_BYTES = 2**14  # the cost of opening a file, as bytes of a piece

Source: TypeAlias = Sequence[str | File] | Stream


class Part(Protocol):
    """A range of a text file, a vectors folder, or a part of a stream."""

    @property
    def start(self) -> int:
        """Not 0 if it continues the input of the part before."""

    @property
    def stop(self) -> int | None: ...

    @property
    def size(self) -> int: ...

    @property
    def label(self) -> str:
        """Names the input that it belongs to."""

    @property
    def identity(self) -> object:
        """Changes when its content does."""

    def is_visible(self) -> bool:
        """Whether this node sees what the driver does."""

    def rows(self, scan: Scan) -> Iterator[Row]: ...

    def lengths(self) -> np.ndarray | None:
        """Each document's number of vectors, if those are given."""

    def check_read(self, documents: int, lengths: np.ndarray | None) -> None:
        """Raises if what was just read cannot be trusted."""

    def place(self, above: int, line: int) -> str:
        """Describes a row's line. `above` counts the lines of the input's earlier parts."""

    def bad_row(self, above: int, line: int, cause: str) -> BadRow: ...


class GivenVectors(Protocol):
    """A corpus's vectors. Its parts are numbered as the corpus's pieces are."""

    @property
    def is_stored(self) -> bool:
        """Whether reading a range of a part costs only that range."""

    def label(self, part: int) -> str: ...

    def read(self, part: int, ranges: Iterable[slice]) -> Iterator[np.ndarray]: ...

    def check_unchanged(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Piece:
    """What one task reads: several small files, or one part of any other kind."""

    parts: tuple[Part, ...]
    is_one_batch: bool = False

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def name(self) -> str:
        """A hash that changes when the piece's content does."""
        return new_hash(ascii([part.identity for part in self.parts]).encode()).hexdigest()


class Corpus:
    def __init__(
        self,
        source: Source,
        columns: Columns | None = None,
        skip_bad_rows: bool = False,
        with_vectors: bool = False,
    ) -> None:
        """`with_vectors` lets the rows of tables give vectors."""
        self._with_vectors = with_vectors
        self.columns, self.skip_bad_rows = columns or Columns(), skip_bad_rows
        self.folders: list[VectorsFolder] = []
        self.given: GivenVectors | None = None  # where they are kept apart from the rows
        self.dim = 0  # of the given vectors, if the corpus starts with any
        self.inputs: list[tuple[str, str]] = []  # what no piece's digest covers, with its version
        self.stream = source if isinstance(source, Stream) else None
        if isinstance(source, Stream):
            self._open_stream(source)
        else:
            try:
                self._open_files(source)
            except OSError as error:
                raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}") from None
        self.size = sum(piece.size for piece in self.pieces)  # in bytes, or a stream's parts

    def rows(self) -> Iterator[Row]:
        for piece in self.pieces:
            for part in piece.parts:
                yield from part.rows(Scan(start=part.start, stop=part.stop))

    def _open_stream(self, stream: Stream) -> None:
        check_stream(stream)
        self.name, self.dim = stream.label, stream.dim
        if self.columns != Columns():
            raise InvalidArgument(f"{self.name} has no columns to name, type or normalise")
        if isinstance(stream, VectorStream):
            self.given = StreamVectors(stream)
            self.inputs = [(stream.name, f"{stream.name}:{stream.dim}")]
        parts = (StreamPart(stream, number) for number in range(stream.parts))
        # A unit lies within a batch, so one batch lets one unit take all of a part's vectors.
        self.pieces = [Piece((part,), is_one_batch=self.given is not None) for part in parts]

    def _open_files(self, paths: Sequence[str | File]) -> None:
        self.name = ", ".join(map(str, paths))
        files = list(map(as_file, paths))
        self.folders = [
            VectorsFolder.open(file.absolute(), self.columns.normalize)
            for file in filter(is_vectors_folder, files)
        ]
        if not self.folders:
            self.pieces = list(self._text_pieces(sources := find_sources(files)))
            self.dim = (self._with_vectors and given_dim(sources, self.columns)) or 0
            return
        self._check_folders(files)
        self.dim, are_ready = self.folders[0].dim, all(each.is_ready for each in self.folders)
        parts = (FolderPart.of(folder, self.columns, not are_ready) for folder in self.folders)
        self.pieces = [Piece((part,)) for part in parts]
        if are_ready:
            self.given = vectors = FolderVectors.of(self.folders)
            self.inputs = list(zip(map(str, vectors.files), vectors.versions, strict=True))

    def _check_folders(self, files: list[File]) -> None:
        if others := [file for file in files if not is_vectors_folder(file)]:
            find_sources(others)  # refuses a wrong name
            raise InvalidArgument(
                f"{self.folders[0].path} is a vectors folder, which cannot be mixed with text in "
                "one build; to give a vectors folder text and metadata, put the table inside it"
            )
        for first, other in zip(self.folders, self.folders[1:], strict=False):
            if first.dim != other.dim:
                raise InvalidArgument(
                    f"{first.path} has vectors of dimension {first.dim} and {other.path} of "
                    f"{other.dim}; an index has one dimension"
                )

    def _text_pieces(self, sources: list[CorpusFile]) -> Iterator[Piece]:
        parts: list[FileRange] = []
        size = 0
        for part in (part for source in sources for part in self._ranges(source)):
            if parts and size + part.size > PIECE_BYTES:
                yield Piece(tuple(parts))
                parts, size = [], 0
            parts.append(part)
            size += part.size + _FILE_BYTES
        yield Piece(tuple(parts))

    def _ranges(self, source: CorpusFile) -> list[FileRange]:
        source = CorpusFile(source.path.absolute(), source.name)  # workers run in another folder
        whole = FileRange(source, self.columns, self._with_vectors, known_stamp(source.path))
        if whole.size <= PIECE_BYTES or not is_divisible(source.path):
            return [whole]
        starts = range(0, whole.size, PIECE_BYTES)
        return [replace(whole, start=at, stop=min(at + PIECE_BYTES, whole.size)) for at in starts]
