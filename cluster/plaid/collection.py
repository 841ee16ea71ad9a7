"""The ids and text of a colbert-ai index, which knows its passages only by position."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import numpy as np

from cluster.build.scan.duplicates import describe_duplicate, id_hash, repeated_hashes, repeated_ids
from cluster.plaid.reader import PlaidIndex
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus.columns import Column, Schema
from latefleet.corpus.documents import Row, checked_row, read_documents
from latefleet.corpus.lines import read_lines
from latefleet.corpus.records import format_of, read_records

SAMPLE = 12
# colbert-ai's own TSV: a position, the text and perhaps a title, which it puts before the text.
_TITLED = Schema((Column("id"), Column("text"), Column("title")), (("id", "text", "title"),))


class Collection:
    """A corpus that is checked to have one row, with a unique id, for each passage."""

    def __init__(self, path: Path, plaid: PlaidIndex, on_row: Callable[[], None]) -> None:
        self._path, first = path, _first_fields(path)
        is_header = {*first} == {"id", "text", "title"}
        self._is_titled = len(first) == 3 and (first[0] == "0" or is_header)
        self._hashes = array("Q")
        step, spread = -(-plaid.passages // SAMPLE), {}
        for position, row in enumerate(self._rows()):
            self._hashes.append(_hash(row))
            if position % step == 0 and position < plaid.passages:
                spread[position] = row
            on_row()
        self._refuse_repeated_ids()

        # colbert-ai allows one header, above rows numbered from 1, and indexes it as passage 0.
        rows = len(self._hashes)
        may_index_header = rows and "id" in first and spread[0].document.id == "1"
        self._headers = plaid.passages - rows
        if self._headers != 0 and not (self._headers == 1 and may_index_header):
            raise InvalidArgument(
                f"{path} has {rows:,} documents, but {plaid.folder} has {plaid.passages:,} "
                "passages; give every passage that colbert-ai indexed, in that order, with any "
                "that were added or removed later"
            )
        self._is_kept = np.concatenate(plaid.lengths)[self._headers :] > 0
        self.kept = int(self._is_kept.sum())
        self.removed = rows - self.kept
        self.sample = {  # by passage
            self._headers + position: row
            for position, row in spread.items()
            if self._is_kept[position] and row.document.text
        }

    def documents(self) -> Iterator[Document | None]:
        """One for each passage. None stands for the header, or a passage that was removed."""
        yield from [None] * self._headers
        for position, (row, known) in enumerate(zip_longest(self._rows(), self._hashes)):
            if row is None or _hash(row) != known:
                raise InvalidArgument(f"{self._path} changed during the import; import it again")
            yield row.document if self._is_kept[position] else None

    def _rows(self) -> Iterator[Row]:
        if not self._is_titled:
            yield from read_documents([self._path])
            return
        for record in read_records(self._path, _TITLED):
            text = " | ".join(filter(None, (record.text("title"), record.text("text"))))
            yield checked_row(Document(record.id("id"), text), record.path, record.line)

    def _refuse_repeated_ids(self) -> None:
        suspects = set(repeated_hashes(np.array(self._hashes)).tolist())
        rows = (row for row in self._rows() if _hash(row) in suspects) if suspects else ()
        for duplicate in repeated_ids((r.document.id, f"{r.path} line {r.line}") for r in rows):
            raise InvalidArgument(describe_duplicate(*duplicate, noun="passage"))


def _first_fields(path: Path) -> list[str]:
    """The fields of a TSV file's first line, in lower case. Empty for any other file."""
    if not path.is_file() or format_of(path) != ".tsv":
        return []
    with closing(line for _, line in read_lines(path) if line.strip()) as lines:
        return [field.strip(' "\r\n') for field in next(lines, "").lower().split("\t")]


def _hash(row: Row) -> int:
    return id_hash(row.document.id.encode())
