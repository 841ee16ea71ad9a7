"""Has the whole corpus read, and draws together what its pieces hold and what is wrong with it."""

from collections.abc import Iterator

import numpy as np

from cluster.build.scan import corpus as pieces
from cluster.build.scan.corpus import Corpus, FileRange, Piece
from cluster.build.scan.reading import (
    PieceSummary,
    ReadOptions,
    id_hash,
    read_if_visible,
    read_piece,
)
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers, Queue, Task
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.lines import BadRow, Scan, place
from latefleet.storage.checksums import new_hash

_ALL_WORKERS = 2**30


class CorpusSummary:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.readings: list[PieceSummary] = []  # one for each piece
        self.inputs = list(corpus.vector_inputs())  # each one's path, and a digest of its content
        self.bad_rows: list[BadRow] = []
        self._lines_above: dict[FileRange, int] = {}  # for the later stretches of a file
        self._lines = 0  # of the last file, so far

    def add(self, reading: PieceSummary) -> list[BadRow]:
        """Takes the next piece's. Returns its bad rows, or raises one that may not be skipped."""
        parts = self.corpus.pieces[len(self.readings)].parts
        for part, (digest, lines) in zip(parts, [*reading.parts, ("", 0)], strict=False):
            if part.start:
                self._lines_above[part] = self._lines
                digest = new_hash((self.inputs.pop()[1] + digest).encode()).hexdigest()
            self._lines = self._lines_above.get(part, 0) + lines
            self.inputs.append((str(part.source.path), digest))
        rows = [
            BadRow(parts[at].source.path, self._lines_above.get(parts[at], 0) + line, cause)
            for at, line, cause in reading.faults
        ]
        if (
            rows and not self.corpus.skip_bad_rows
        ):  # an earlier run, which saved the reading, may have
            raise rows[0]
        if reading.is_stopped:
            raise rows[-1]
        self.readings.append(reading)
        self.bad_rows += rows
        return rows

    @property
    def documents(self) -> int:
        return sum(len(reading.id_hashes) for reading in self.readings)

    @property
    def bytes(self) -> int:
        return sum(reading.bytes for reading in self.readings)

    def check(self) -> None:
        self.check_not_empty()
        for duplicate in self.duplicates():
            raise InvalidArgument(describe_duplicate(*duplicate))

    def check_not_empty(self) -> None:
        if not self.documents:
            raise InvalidArgument(
                f"there are no documents in {self.corpus.name}; give at least one"
            )
        if self.corpus.folders and not any(len(each.vectors) for each in self.corpus.folders):
            raise InvalidArgument(f"there are no vectors in {self.corpus.name}; give at least one")

    def duplicates(self) -> Iterator[tuple[str, str, str]]:
        """Each repeat of an id, with its first place and this one.

        Equal hashes are only suspects: their pieces are read again, to compare ids and find lines.
        """
        ordered = np.concatenate([reading.id_hashes for reading in self.readings])
        ordered.sort()
        repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        places: dict[str, str] = {}
        for piece, reading in zip(self.corpus.pieces, self.readings, strict=True):
            if suspects := set(np.intersect1d(reading.id_hashes, repeated).tolist()):
                for identifier, where in self._places(piece, suspects):
                    if identifier in places:
                        yield identifier, places[identifier], where
                    places.setdefault(identifier, where)

    def _places(self, piece: Piece, hashes: set[int]) -> Iterator[tuple[str, str]]:
        for part in piece.parts:
            path, above = part.source.path, self._lines_above.get(part, 0)
            is_numbered = piece.folder and not (path / "ids.txt").is_file()
            file = path / "ids.txt" if piece.folder else path
            for row in piece.rows(part, Scan(lambda row: None, part.start, part.stop)):
                if id_hash(row.document.id.encode(errors="replace")) in hashes:
                    numbered = f"{path} (numbered from 0, as it has no ids.txt)"
                    yield (
                        row.document.id,
                        numbered if is_numbered else place(file, above + row.line),
                    )


def scan_corpus(
    corpus: Corpus,
    options: ReadOptions,
    get_workers: GetWorkers,
    progress: Progress,
    label: str = "skipped",
) -> CorpusSummary:
    """Lists each bad row after `word`, and raises at the first that may not be skipped."""
    summary = CorpusSummary(corpus)
    with progress.stage("Reading the corpus", "bytes", corpus.bytes) as advance:
        for piece, reading in zip(
            corpus.pieces, _readings(corpus, options, get_workers), strict=True
        ):
            for row in summary.add(reading):
                progress.note(f"{label}: {row}")
            advance(piece.size)
    return summary


def _readings(
    corpus: Corpus, options: ReadOptions, get_workers: GetWorkers
) -> Iterator[PieceSummary]:
    """In order. A small corpus is read here, so that its faults are seen before Ray starts."""
    is_small = len(corpus.pieces) == 1 and corpus.bytes <= pieces.PIECE_BYTES
    if corpus.folders or is_small:
        yield from (read_piece(piece, options) for piece in corpus.pieces)
        return
    tasks = [Task(read_if_visible, (piece, options)) for piece in corpus.pieces]
    numbers = {id(task): number for number, task in enumerate(tasks)}
    early: dict[int, PieceSummary | None] = {}
    next_piece = 0
    for task, reading in get_workers(_ALL_WORKERS).run(Queue(tasks)):
        early[numbers[id(task)]] = reading
        while next_piece in early:
            yield early.pop(next_piece) or read_piece(corpus.pieces[next_piece], options)
            next_piece += 1


def describe_duplicate(identifier: str, first: str, again: str) -> str:
    return f"duplicate id {identifier!r} at {first} and {again}; give every document its own id"
