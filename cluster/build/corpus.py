"""A build's input, text or vectors, as one stream of documents, and the checks made on it."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from latefleet.corpus.documents import Row, read_documents
from latefleet.corpus.sources import find_sources
from latefleet.corpus.vectors import VectorsFolder, is_vectors_folder
from latefleet.errors import InvalidArgument
from latefleet.index.checksums import new_hash
from latefleet.index.segment import stored_fields
from latefleet.results import Document

_SUSPECTS_PER_READING = 1024


@dataclass(frozen=True, slots=True)
class Survey:
    documents: int
    characters: int
    inputs: list[tuple[str, str]]  # each file or vectors folder, and a digest of what it held


class Corpus:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [Path(path) for path in paths]
        find_sources([path for path in self._paths if not path.is_dir()])  # refuses a wrong name
        self.folders = [VectorsFolder.open(path) for path in self._paths if is_vectors_folder(path)]
        if 0 < len(self.folders) < len(self._paths):
            raise InvalidArgument(
                f"{self.folders[0].path} is a vectors folder, which cannot be mixed with text in "
                "one build; give only vectors folders or only text"
            )
        for first, other in zip(self.folders, self.folders[1:], strict=False):
            if first.dim != other.dim:
                raise InvalidArgument(
                    f"{first.path} has vectors of dimension {first.dim} and {other.path} of "
                    f"{other.dim}; an index has one dimension"
                )
        self._stamps = self._vector_stamps()

    def rows(self) -> Iterator[Row]:
        if not self.folders:
            yield from read_documents(self._paths)
        for folder in self.folders:
            for line, identifier in enumerate(folder.ids(), 1):
                yield Row(Document(identifier), folder.path, line)

    def survey(self, on_document: Callable[[], None]) -> Survey:
        """Read everything but the vectors' values, refusing bad rows, repeated ids or nothing."""
        id_hashes = array("Q")
        characters = 0
        digests = InputDigests()
        for row in self.rows():
            id_hashes.append(_id_hash(digests.add(row)))
            characters += len(row.document.text)
            on_document()
        named = ", ".join(map(str, self._paths))
        if not id_hashes:
            raise InvalidArgument(f"there are no documents in {named}; give at least one")
        if self.folders and not any(len(folder.vectors) for folder in self.folders):
            raise InvalidArgument(f"there are no vectors in {named}; give at least one")
        self._refuse_repeated_ids(np.frombuffer(id_hashes, np.uint64))
        return Survey(len(id_hashes), characters, digests.by_path() + self._stamps)

    def check_unchanged(self, survey: Survey, reread: "InputDigests") -> None:
        if changed := first_difference(survey.inputs, reread.by_path() + self._stamps):
            raise _changed(changed)

    def check_vectors_unchanged(self) -> None:
        if changed := first_difference(self._stamps, self._vector_stamps()):
            raise _changed(changed)

    def _vector_stamps(self) -> list[tuple[str, str]]:
        """vectors.npy is known by size and time, since hashing it would be a long step."""
        stamps = []
        for folder in self.folders:
            status = (folder.path / "vectors.npy").stat()
            stamps += [
                (str(folder.path / "vectors.npy"), f"{status.st_size}:{status.st_mtime_ns}"),
                (str(folder.path / "lengths.npy"), new_hash(folder.offsets.data).hexdigest()),
            ]
        return stamps

    def _refuse_repeated_ids(self, id_hashes: np.ndarray) -> None:
        """Equal hashes are only suspects: another reading compares the ids and finds the lines."""
        order = np.argsort(id_hashes, kind="stable")
        ordered = id_hashes[order]
        repeats = np.sort(order[1:][ordered[1:] == ordered[:-1]])
        for start in range(0, len(repeats), _SUSPECTS_PER_READING):
            suspects = set(id_hashes[repeats[start : start + _SUSPECTS_PER_READING]].tolist())
            places: dict[str, str] = {}
            for row in self.rows():
                identifier = row.document.id
                if _id_hash(identifier.encode()) not in suspects:
                    continue
                if identifier in places:
                    raise InvalidArgument(
                        f"duplicate id {identifier!r} at {places[identifier]} and "
                        f"{self._place(row)}; give every document its own id"
                    )
                places[identifier] = self._place(row)

    def _place(self, row: Row) -> str:
        if not self.folders:
            return f"{row.path} line {row.line}"
        if (row.path / "ids.txt").exists():
            return f"{row.path / 'ids.txt'} line {row.line}"
        return f"{row.path} (numbered from 0, as it has no ids.txt)"


class InputDigests:
    """Hashes the documents of each input, which come one input after another."""

    def __init__(self) -> None:
        self._finished: list[tuple[str, str]] = []
        self._path: Path | None = None
        self._digest = new_hash()

    def add(self, row: Row) -> bytes:
        """Returns the row's id as it is stored."""
        if row.path is not self._path and row.path != self._path:
            self.by_path()
            self._path = row.path
        try:
            fields = stored_fields(row.document)
        except InvalidArgument as error:
            raise InvalidArgument(f"{row.path} line {row.line}: {error}") from None
        self._digest.update(b"%b\xff%b\xff%b\xff" % fields)  # 0xff is never part of UTF-8
        return fields[0]

    def by_path(self) -> list[tuple[str, str]]:
        if self._path is not None:
            self._finished.append((str(self._path), self._digest.hexdigest()))
            self._path = None
            self._digest.reset()
        return self._finished


def first_difference(old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> str | None:
    """The path of an input that was changed, added or removed. One that only moved is the same."""
    if [digest for _, digest in old] == [digest for _, digest in new]:
        return None
    for ours, theirs in ((new, old), (old, new)):
        known = {digest for _, digest in theirs}
        for path, digest in ours:
            if digest not in known:
                return path
    return "the order of the inputs"


def _id_hash(identifier: bytes) -> int:
    return xxhash.xxh3_64_intdigest(identifier)


def _changed(path: str) -> InvalidArgument:
    return InvalidArgument(f"{path} changed during the build; build again once it is complete")
