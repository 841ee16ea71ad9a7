"""A corpus that is already encoded: vectors.npy, lengths.npy and, optionally, ids.txt."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.files import File, Remote, as_file, open_array
from latefleet.corpus.lines import read_lines
from latefleet.corpus.records import TABLE_READERS, Record, format_of

ARRAYS = ("vectors.npy", "lengths.npy")


def is_vectors_folder(path: File) -> bool:
    if isinstance(path, Remote) and format_of(path) in TABLE_READERS:
        return False  # without permission to list, asking for a missing object is an error
    return any((path / name).is_file() for name in ARRAYS)


@dataclass(frozen=True, eq=False)
class VectorsFolder:
    path: File
    vectors: np.ndarray  # float16 or float32 [vectors, dim], as `open_array` gives it
    offsets: np.ndarray  # int64 [documents + 1]

    @classmethod
    def open(cls, path: str | File) -> "VectorsFolder":
        """Check shapes and counts, without reading the vectors' values."""
        path = as_file(path)
        vectors, lengths = _map(path / "vectors.npy"), _map(path / "lengths.npy")
        if vectors.ndim != 2 or not vectors.shape[1]:
            raise InvalidArgument(
                f"{path / 'vectors.npy'} has shape {vectors.shape}; "
                "it must be [vectors, dim], one document after another with no padding"
            )
        if vectors.dtype not in (np.float16, np.float32):
            raise InvalidArgument(
                f"{path / 'vectors.npy'} holds {vectors.dtype}; save it as float16 or float32"
            )
        folder = cls(path, vectors, _offsets(path / "lengths.npy", lengths, len(vectors)))
        if (path / "ids.txt").is_file() and (ids := sum(1 for _ in folder.ids())) != len(lengths):
            raise InvalidArgument(
                f"{path / 'ids.txt'} has {ids:,} ids for the {len(lengths):,} documents "
                "of lengths.npy; write one id a line, with no header"
            )
        return folder

    @property
    def dim(self) -> int:
        return self.vectors.shape[1]

    @property
    def documents(self) -> int:
        return len(self.offsets) - 1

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


def _offsets(path: File, lengths: np.ndarray, vectors: int) -> np.ndarray:
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise InvalidArgument(
            f"{path} holds {lengths.dtype} of shape {lengths.shape}; "
            "it must be one integer for each document"
        )
    lengths = lengths[:]
    if len(wrong := np.flatnonzero((lengths < 0) | (lengths > vectors))):
        raise InvalidArgument(
            f"{path} gives document {wrong[0]} the length {lengths[wrong[0]]}; "
            f"a length is from 0 to the {vectors:,} rows of vectors.npy"
        )
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if offsets[-1] != vectors:
        raise InvalidArgument(
            f"{path} adds up to {offsets[-1]:,} but vectors.npy has {vectors:,} rows; "
            "give each document's number of vectors"
        )
    return offsets
