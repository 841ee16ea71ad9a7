"""A corpus that is already encoded: vectors.npy, lengths.npy, and perhaps ids.txt and tables."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.files import File, Remote, as_file, format_of, open_array
from latefleet.corpus.lines import describe_line, read_lines
from latefleet.corpus.records import TABLE_READERS, Record

ARRAYS = ("vectors.npy", "lengths.npy")
_BFLOAT16 = np.dtype("V2")  # NumPy has no such type, and saves its bytes
_BLOCK_BYTES = 2**23

log = logging.getLogger(__name__)


def is_vectors_folder(path: File) -> bool:
    if isinstance(path, Remote) and format_of(path) in TABLE_READERS:
        return False  # without permission to list, asking for a missing object is an error
    return any((path / name).is_file() for name in ARRAYS)


def normalized(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors, without the rows of zeros. NaN and infinity are left for a check to refuse."""
    filled = vectors[(vectors != 0).any(axis=1)].astype(np.float64)
    with np.errstate(invalid="ignore"):
        return (filled / np.linalg.norm(filled, axis=1, keepdims=True)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class VectorsFolder:
    path: File
    vectors: np.ndarray  # [vectors, dim], or [documents, tokens, dim]; as `open_array` gives it
    offsets: np.ndarray  # int64 [documents + 1]
    tables: tuple[File, ...] = ()  # the documents' ids, text and metadata, in order
    is_ready: bool = True  # whether `vectors` can be compressed as they are stored

    @classmethod
    def open(cls, path: str | File, normalize: bool = False) -> "VectorsFolder":
        """Check shapes and counts, without reading the vectors' values."""
        path = as_file(path)
        vectors = _map(path / "vectors.npy")
        if vectors.ndim not in (2, 2 + normalize) or not vectors.shape[-1]:
            raise InvalidArgument(
                f"{path / 'vectors.npy'} has shape {vectors.shape}; it must be [vectors, dim], one "
                "document after another. A padded batch, [documents, tokens, dim], needs "
                "`build --normalize-vectors` or `upsert --normalize-vectors`"
            )
        if vectors.dtype.kind != "f" and vectors.dtype != _BFLOAT16:
            raise InvalidArgument(
                f"{path / 'vectors.npy'} holds {vectors.dtype}; save it as float16 or float32"
            )
        is_ready = vectors.dtype in (np.float16, np.float32) and not normalize
        folder = cls(
            path, vectors, _offsets(path / "lengths.npy", vectors), _tables(path), is_ready
        )
        if folder.has_ids and (ids := sum(1 for _ in folder.ids())) != folder.documents:
            raise InvalidArgument(
                f"{path / 'ids.txt'} has {ids:,} ids for the {folder.documents:,} documents "
                "of lengths.npy; write one id a line, with no header"
            )
        return folder

    @property
    def dim(self) -> int:
        return self.vectors.shape[-1]

    @property
    def documents(self) -> int:
        return len(self.offsets) - 1

    @property
    def has_ids(self) -> bool:
        return (self.path / "ids.txt").is_file()

    @property
    def files(self) -> list[File]:
        """All that is read, apart from vectors.npy."""
        named = [self.path / "lengths.npy", self.path / "ids.txt"]
        return [*(file for file in named if file.is_file()), *self.tables]

    def place(self, number: int) -> str:
        """Describes a document by its number from 1."""
        if self.has_ids:
            return describe_line(self.path / "ids.txt", number)
        if self.tables:
            return f"{self.path}, document {number - 1}"
        return f"{self.path} (numbered from 0, as it has no ids.txt)"

    def matrices(self) -> Iterator[np.ndarray]:
        """Each document's vectors, read a block at a time."""
        is_padded = self.vectors.ndim == 3
        rows = np.arange(self.documents + 1) if is_padded else self.offsets
        step = _BLOCK_BYTES // (4 * max(1, int(np.prod(self.vectors.shape[1:])))) + 1
        cuts = np.unique([*np.searchsorted(rows, range(0, rows[-1], step)), 0, self.documents])
        for first, last in pairwise(cuts.tolist()):
            block = np.array(open_array(self.path / "vectors.npy")[rows[first] : rows[last]])
            if block.dtype == _BFLOAT16:
                block = (block.view("<u2").astype(np.uint32) << 16).view(np.float32)
            ends = self.offsets[first : last + 1] - self.offsets[first]
            for at, (start, stop) in enumerate(pairwise(ends.tolist())):
                if is_padded and block[at, stop - start :].any() and not block[at, 0].any():
                    raise InvalidArgument(
                        f"{self.path / 'vectors.npy'} pads document {first + at} at its start, so "
                        "its length would cut it; remove lengths.npy"
                    )
                yield block[at, : stop - start] if is_padded else block[start:stop]

    def ids(self) -> Iterator[str]:
        path = self.path / "ids.txt"
        if not path.is_file():
            yield from map(str, range(self.documents))
            return
        for number, line in read_lines(path):
            if number <= self.documents or line.strip():  # empty lines may end the file
                yield Record(path, number, {"id": line}, {}).id("id")


def _map(path: File) -> np.ndarray:
    try:
        array = open_array(path)
        if array.ndim:
            array[-1:]  # refuses an object that was cut short
        return array
    except FileNotFoundError:
        raise InvalidArgument(
            f"{path} is missing; a vectors folder holds vectors.npy and lengths.npy"
        ) from None
    except (OSError, ValueError) as error:
        raise InvalidArgument(
            f"{path} is not a complete array of numbers written by numpy.save: {error}"
        ) from None


def _tables(folder: File) -> tuple[File, ...]:
    """The tables in the folder itself, without queries, judgments and files of settings."""
    files: Sequence[File]
    try:
        files = folder.walk() if isinstance(folder, Remote) else list(folder.iterdir())
    except OSError as error:
        raise InvalidArgument(f"cannot list {folder}: {error.strerror}") from None
    tables = []
    for file in sorted(files, key=lambda file: file.name):
        name = file.name.lower()
        if file.parent != folder or format_of(file) not in TABLE_READERS or name.startswith("."):
            continue
        is_other = format_of(file) == ".json" and not name.startswith(("corpus", "documents"))
        if is_other or name.startswith(("queries", "qrels")):
            log.warning("Left out %r; name a table of documents corpus%s", str(file), file.suffix)
        else:
            tables.append(file)
    return tuple(tables)


def _offsets(path: File, vectors: np.ndarray) -> np.ndarray:
    is_padded = vectors.ndim == 3
    most = vectors.shape[-2]
    lengths = np.full(len(vectors), most) if is_padded and not path.is_file() else _map(path)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise InvalidArgument(
            f"{path} holds {lengths.dtype} of shape {lengths.shape}; "
            "it must be one integer for each document"
        )
    lengths = lengths[:]
    if len(wrong := np.flatnonzero((lengths < 0) | (lengths > most))):
        raise InvalidArgument(
            f"{path} gives document {wrong[0]} the length {lengths[wrong[0]]}; "
            f"a length is from 0 to the {most:,} rows of vectors.npy"
        )
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if is_padded and len(lengths) != len(vectors):
        raise InvalidArgument(
            f"{path} has {len(lengths):,} lengths for the {len(vectors):,} documents of vectors.npy"
        )
    if not is_padded and offsets[-1] != most:
        raise InvalidArgument(
            f"{path} adds up to {offsets[-1]:,} but vectors.npy has {most:,} rows; "
            "give each document's number of vectors"
        )
    return offsets
