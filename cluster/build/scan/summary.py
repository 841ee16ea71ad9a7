"""Runs the corpus scan, and combines the pieces' results: counts, bad rows and duplicate ids."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from cluster.build.scan import corpus as pieces
from cluster.build.scan.corpus import Corpus
from cluster.build.scan.duplicates import IdHashes, describe_duplicate, id_hash, repeated_ids
from cluster.build.scan.reading import ReadOptions, ReadResult, read_if_visible, read_piece
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers, Task, in_order
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.lines import BadRow, Scan
from latefleet.storage.checksums import new_hash

_ALL_WORKERS = 2**30


class CorpusSummary:
    def __init__(
        self,
        corpus: Corpus,
        results: Iterable[ReadResult],
        on_piece: Callable[[int, ReadResult, list[BadRow]], None],
    ) -> None:
        """Takes each piece's result in turn. Raises at a bad row that may not be skipped."""
        self.corpus = corpus
        self.results: list[ReadResult] = []  # one for each piece, without its hashes
        self.inputs = list(corpus.inputs)  # each one's name, and a digest of its content
        self.bad_rows: list[BadRow] = []
        self._lines_above: list[list[int]] = []  # by piece and part: its file's earlier lines
        self._lines = 0  # lines read so far in the current file
        with TemporaryFile() as file:
            hashes = IdHashes(file)
            for piece, result in zip(corpus.pieces, results, strict=True):
                on_piece(piece.size, result, self._add(result))
                hashes.add(result.id_hashes)
            self._suspects = hashes.suspects()

    def _add(self, result: ReadResult) -> list[BadRow]:
        parts, above = self.corpus.pieces[len(self.results)].parts, []
        for part, (digest, lines) in zip(parts, [*result.parts, ("", 0)], strict=False):
            if part.start:
                digest = new_hash((self.inputs.pop()[1] + digest).encode()).hexdigest()
            above.append(self._lines if part.start else 0)
            self._lines = above[-1] + lines
            self.inputs.append((part.label, digest))
        rows = [parts[at].bad_row(above[at], line, cause) for at, line, cause in result.faults]
        if rows and not self.corpus.skip_bad_rows:  # a saved result may have skipped them
            raise rows[0]
        if result.is_stopped:
            raise rows[-1]
        self.results.append(replace(result, id_hashes=np.empty(0, np.uint64)))
        self._lines_above.append(above)
        self.bad_rows += rows
        return rows

    @property
    def documents(self) -> int:
        return sum(result.documents for result in self.results)

    @property
    def rows(self) -> int:
        """How many vectors were given."""
        return sum(result.rows for result in self.results)

    @property
    def vectors(self) -> int:
        """The same after pooling."""
        return sum(result.vectors for result in self.results)

    @property
    def to_encode(self) -> int:
        return sum(result.to_encode for result in self.results)

    @property
    def bytes(self) -> int:
        return sum(result.bytes for result in self.results)

    @property
    def has_text(self) -> bool:
        return any(result.has_text for result in self.results)

    def bad_rows_as_json(self) -> list[dict[str, Any]]:
        return [{"file": str(r.path), "line": r.line, "cause": r.cause} for r in self.bad_rows]

    def check(self) -> None:
        self.check_not_empty()
        # One hash at a time, so that a corpus that was given twice is not read again whole.
        for value in (value for hashes in self._suspects.values() for value in hashes):
            holders = {piece: [value] for piece, own in self._suspects.items() if value in own}
            for duplicate in self._duplicates(holders):
                raise InvalidArgument(describe_duplicate(*duplicate))

    def check_not_empty(self) -> None:
        if not self.documents:
            raise InvalidArgument(
                f"there are no documents in {self.corpus.name}; give at least one"
            )
        if not (self.to_encode or self.rows):
            raise InvalidArgument(f"there are no vectors in {self.corpus.name}; give at least one")

    def duplicates(self) -> Iterator[tuple[str, str, str]]:
        """Each repeated id, where it first appeared, and where it appears again."""
        return self._duplicates(self._suspects)

    def _duplicates(self, suspects: Mapping[int, Iterable[int]]) -> Iterator[tuple[str, str, str]]:
        """Pieces with equal id hashes are read again, to compare the ids and find their lines."""
        return repeated_ids(
            place
            for piece, hashes in suspects.items()
            for place in self._places(piece, set(map(int, hashes)))
        )

    def _places(self, piece: int, hashes: set[int]) -> Iterator[tuple[str, str]]:
        for part, above in zip(
            self.corpus.pieces[piece].parts, self._lines_above[piece], strict=True
        ):
            for row in part.rows(Scan(lambda row: None, part.start, part.stop)):
                if id_hash(row.document.id.encode(errors="replace")) in hashes:
                    yield row.document.id, part.place(above, row.line)


def scan_corpus(
    corpus: Corpus, options: ReadOptions, get_workers: GetWorkers, progress: Progress, label: str
) -> CorpusSummary:
    """Prints each bad row after `label`, and raises at the first that may not be skipped."""

    def report(size: int, result: ReadResult, bad_rows: list[BadRow]) -> None:
        for row in bad_rows:
            progress.note(f"{label}: {row}")
        advance(size)

    noun = "parts" if corpus.stream else "bytes"
    with progress.stage("Reading the corpus", noun, corpus.size) as advance:
        return CorpusSummary(corpus, _results(corpus, options, get_workers), report)


def scan_in_process(corpus: Corpus, on_documents: Callable[[int], None]) -> CorpusSummary:
    """Reads the corpus without workers. Refuses bad rows, duplicate ids and an empty corpus."""
    results = (read_piece(piece, ReadOptions(corpus.skip_bad_rows)) for piece in corpus.pieces)
    summary = CorpusSummary(corpus, results, lambda _, result, __: on_documents(result.documents))
    summary.check()
    return summary


def _results(corpus: Corpus, options: ReadOptions, get_workers: GetWorkers) -> Iterator[ReadResult]:
    """Yields results in order. The driver reads a small corpus itself, before workers start."""
    is_small = len(corpus.pieces) == 1 and corpus.size <= pieces.PIECE_BYTES
    if corpus.folders or is_small:
        yield from (read_piece(piece, options) for piece in corpus.pieces)
        return
    tasks = (Task(read_if_visible, (piece, options)) for piece in corpus.pieces)
    results = in_order(get_workers(len(corpus.pieces) if corpus.given else _ALL_WORKERS), tasks)
    for piece, result in zip(corpus.pieces, results, strict=True):
        yield result or read_piece(piece, options)
