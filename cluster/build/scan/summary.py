"""Runs the corpus scan, and combines the pieces' results: counts, bad rows and duplicate ids."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from cluster.build.scan import corpus as pieces
from cluster.build.scan.corpus import Corpus, FileRange, Piece
from cluster.build.scan.reading import ReadOptions, ReadResult, id_hash, read_if_visible, read_piece
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers, Queue, Task
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.lines import BadRow, Scan, describe_line
from latefleet.storage.checksums import new_hash

_ALL_WORKERS = 2**30


class CorpusSummary:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.results: list[ReadResult] = []  # one for each piece
        self.inputs = list(corpus.vector_inputs())  # each one's path, and a digest of its content
        self.bad_rows: list[BadRow] = []
        self._lines_above: dict[FileRange, int] = {}  # a file's lines before each range
        self._lines = 0  # lines read so far in the current file

    def add(self, result: ReadResult) -> list[BadRow]:
        """Adds the next piece's result. Returns its bad rows, or raises one that is fatal."""
        parts = self.corpus.pieces[len(self.results)].parts
        for part, (digest, lines) in zip(parts, [*result.parts, ("", 0)], strict=False):
            if part.start:
                self._lines_above[part] = self._lines
                digest = new_hash((self.inputs.pop()[1] + digest).encode()).hexdigest()
            self._lines = self._lines_above.get(part, 0) + lines
            self.inputs.append((str(part.source.path), digest))
        rows = [
            BadRow(parts[at].source.path, self._lines_above.get(parts[at], 0) + line, cause)
            for at, line, cause in result.faults
        ]
        if rows and not self.corpus.skip_bad_rows:  # a saved result may have skipped them
            raise rows[0]
        if result.is_stopped:
            raise rows[-1]
        self.results.append(result)
        self.bad_rows += rows
        return rows

    @property
    def documents(self) -> int:
        return sum(len(result.id_hashes) for result in self.results)

    @property
    def bytes(self) -> int:
        return sum(result.bytes for result in self.results)

    def bad_rows_as_json(self) -> list[dict[str, Any]]:
        return [{"file": str(r.path), "line": r.line, "cause": r.cause} for r in self.bad_rows]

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
        """Each repeated id, where it first appeared, and where it appears again.

        Pieces with equal id hashes are read again, to compare the ids and find their lines.
        """
        repeated = repeated_hashes(np.concatenate([each.id_hashes for each in self.results]))
        return repeated_ids(
            place
            for piece, result in zip(self.corpus.pieces, self.results, strict=True)
            if (suspects := set(np.intersect1d(result.id_hashes, repeated).tolist()))
            for place in self._places(piece, suspects)
        )

    def _places(self, piece: Piece, hashes: set[int]) -> Iterator[tuple[str, str]]:
        for part in piece.parts:
            path, above = part.source.path, self._lines_above.get(part, 0)
            is_numbered = piece.folder and not (path / "ids.txt").is_file()
            file = path / "ids.txt" if piece.folder else path
            numbered = f"{path} (numbered from 0, as it has no ids.txt)"
            for row in piece.rows(part, Scan(lambda row: None, part.start, part.stop)):
                if id_hash(row.document.id.encode(errors="replace")) in hashes:
                    where = numbered if is_numbered else describe_line(file, above + row.line)
                    yield row.document.id, where


def scan_corpus(
    corpus: Corpus, options: ReadOptions, get_workers: GetWorkers, progress: Progress, label: str
) -> CorpusSummary:
    """Prints each bad row after `label`, and raises at the first that may not be skipped."""
    summary = CorpusSummary(corpus)
    with progress.stage("Reading the corpus", "bytes", corpus.bytes) as advance:
        results = _results(corpus, options, get_workers)
        for piece, result in zip(corpus.pieces, results, strict=True):
            for row in summary.add(result):
                progress.note(f"{label}: {row}")
            advance(piece.size)
    return summary


def scan_in_process(corpus: Corpus, on_documents: Callable[[int], None]) -> CorpusSummary:
    """Reads the corpus without workers. Refuses bad rows, duplicate ids and an empty corpus."""
    summary = CorpusSummary(corpus)
    for piece in corpus.pieces:
        summary.add(result := read_piece(piece, ReadOptions(corpus.skip_bad_rows)))
        on_documents(len(result.id_hashes))
    summary.check()
    return summary


def _results(corpus: Corpus, options: ReadOptions, get_workers: GetWorkers) -> Iterator[ReadResult]:
    """Yields results in order. The driver reads a small corpus itself, before Ray starts."""
    is_small = len(corpus.pieces) == 1 and corpus.bytes <= pieces.PIECE_BYTES
    if corpus.folders or is_small:
        yield from (read_piece(piece, options) for piece in corpus.pieces)
        return
    tasks = [Task(read_if_visible, (piece, options)) for piece in corpus.pieces]
    numbers = {id(task): number for number, task in enumerate(tasks)}
    early: dict[int, ReadResult | None] = {}
    next_piece = 0
    for task, result in get_workers(_ALL_WORKERS).run(Queue(tasks)):
        early[numbers[id(task)]] = result
        while next_piece in early:
            yield early.pop(next_piece) or read_piece(corpus.pieces[next_piece], options)
            next_piece += 1


def repeated_hashes(hashes: np.ndarray) -> np.ndarray:
    """Sorts `hashes` in place, since there is one for every document of a corpus."""
    hashes.sort()
    return np.unique(hashes[1:][hashes[1:] == hashes[:-1]])


def repeated_ids(places: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, str]]:
    """Takes ids with their places. Yields each repeat with its first place and its own."""
    first: dict[str, str] = {}
    for identifier, where in places:
        if identifier in first:
            yield identifier, first[identifier], where
        first.setdefault(identifier, where)


def describe_duplicate(identifier: str, first: str, again: str, noun: str = "document") -> str:
    return f"duplicate id {identifier!r} at {first} and {again}; give every {noun} its own id"
