"""A corpus in numbered parts, which workers generate or fetch, and which is never stored whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import NewDocument, check_document
from latefleet.corpus.documents import Row
from latefleet.corpus.lines import BadRow, Scan

PART_BYTES = 2**25  # for streams that cut themselves into parts


class Stream(ABC):
    """Documents whose text a build encodes. A part must be the same each time it is asked for.

    The object is pickled into every task, so it should hold addresses rather than data.
    """

    name: str  # stands for the content, so give changed content a new name
    parts: int
    dim: int = 0  # of any vectors that it gives

    @abstractmethod
    def documents(self, part: int) -> Iterable[NewDocument]:
        """A part's documents, as an upsert takes them, without vectors."""

    @property
    def label(self) -> str:
        return self.name

    def is_visible(self) -> bool:
        """Whether this node can read the parts. If a worker cannot, the driver reads them."""
        return True

    def check(self, given: NewDocument) -> Document:
        document = check_document(given)
        if document.vectors is not None:
            raise InvalidArgument("it has vectors, which a build takes from a VectorStream")
        return document

    def place(self, part: int, position: int) -> str:
        """Where a document is, for error messages."""
        return f"{self.name}, part {part}, document {position}"


class VectorStream(Stream):
    """Documents that are already encoded. A build holds a part's compressed vectors in memory."""

    @abstractmethod
    def lengths(self, part: int) -> ArrayLike:
        """How many vectors each of the part's documents has."""

    @abstractmethod
    def vectors(self, part: int) -> np.ndarray:
        """float16 or float32 [vectors, dim]: unit vectors, one document's after another's."""

    def check(self, given: NewDocument) -> Document:
        return super().check({"text": "", **given} if isinstance(given, Mapping) else given)


class CheckedStream(Stream):
    """Its documents are checked already, and may hold vectors. A bad one comes as its error."""

    def check(self, given: Any) -> Document:
        if isinstance(given, InvalidArgument):
            raise given
        return given


class BadDocument(BadRow):
    """A fault in a stream, which has no lines. Its `path` is the document's whole place."""

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


@dataclass(frozen=True, slots=True)
class StreamPart:
    stream: Stream
    start: int  # the part's number
    stop = None
    size = 1

    @property
    def label(self) -> str:
        return self.stream.label

    @property
    def identity(self) -> object:
        return self.stream.name, self.start

    def is_visible(self) -> bool:
        return self.stream.is_visible()

    def rows(self, scan: Scan) -> Iterator[Row]:
        path = Path(self.label)
        for position, given in enumerate(self.stream.documents(self.start)):
            try:
                yield Row(self.stream.check(given), path, position)
            except InvalidArgument as error:
                row = self.bad_row(0, position, str(error))
                if isinstance(self.stream, VectorStream):  # skipping would shift the vectors
                    raise row from None
                scan.reject(row)

    def lengths(self) -> np.ndarray | None:
        if not isinstance(self.stream, VectorStream):
            return None
        lengths = np.asarray(self.stream.lengths(self.start))
        is_whole = lengths.dtype.kind in "iu" or not lengths.size
        if lengths.ndim != 1 or not is_whole or (lengths < 0).any():
            raise InvalidArgument(
                f"{self}: lengths must be one integer of 0 or more for each document"
            )
        return lengths.astype(np.int64)

    def check_read(self, documents: int, lengths: np.ndarray | None) -> None:
        if lengths is not None and len(lengths) != documents:
            raise InvalidArgument(
                f"{self} has {documents:,} documents and {len(lengths):,} lengths"
            )

    def place(self, above: int, line: int) -> str:
        return self.stream.place(self.start, line)

    def bad_row(self, above: int, line: int, cause: str) -> BadRow:
        return BadDocument(self.place(above, line), line, cause)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.stream.name}, part {self.start}"


@dataclass(frozen=True, slots=True)
class StreamVectors:
    stream: VectorStream
    is_stored = False

    def label(self, part: int) -> str:
        return str(StreamPart(self.stream, part))

    def read(self, part: int, ranges: Iterable[slice]) -> Iterator[np.ndarray]:
        vectors = self.stream.vectors(part)
        shape = int(np.sum(self.stream.lengths(part))), self.stream.dim
        found = getattr(vectors, "dtype", type(vectors).__name__), getattr(vectors, "shape", ())
        if found[0] not in (np.float16, np.float32) or tuple(found[1]) != shape:
            raise InvalidArgument(
                f"{self.label(part)}: its vectors are {found[0]} of shape {found[1]}, but its "
                f"lengths call for float16 or float32 of shape {shape}"
            )
        for rows in ranges:
            if rows.stop > shape[0]:
                raise InvalidArgument(
                    f"{self.label(part)} has changed since the build began; a part must be the "
                    "same each time, and changed content needs a new name"
                )
            yield np.ascontiguousarray(vectors[rows])

    def check_unchanged(self) -> None:
        """Only its name says what a stream holds."""


def check_stream(stream: Stream) -> None:
    kind = type(stream).__name__
    if not isinstance(name := getattr(stream, "name", None), str) or not name:
        raise InvalidArgument(f"{kind}.name must be text that stands for the stream's content")
    for attribute in ("parts", "dim") if isinstance(stream, VectorStream) else ("parts",):
        if type(value := getattr(stream, attribute, None)) is not int or value < 1:
            raise InvalidArgument(f"{kind}.{attribute} must be an int of 1 or more, not {value!r}")
