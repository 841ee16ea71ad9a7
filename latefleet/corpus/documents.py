"""Streams the documents of a corpus, each with its file and line."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import check_document
from latefleet.corpus.columns import Column, Schema, excerpt
from latefleet.corpus.files import File
from latefleet.corpus.lines import MAX_ROW_CHARACTERS, BadRow, Scan, read_lines, refuse, too_long
from latefleet.corpus.records import Record, read_records
from latefleet.corpus.sources import CorpusFile, find_sources

_ID = Column("id", ("doc_id", "document_id", "docno", "pid", "passage_id", "corpus_id"))
_VECTORS = Column("vectors", required=False)
_TEXT = Column(
    "text", ("contents", "content", "body", "passage", "document", "abstract"), unless="vectors"
)
_TITLE = Column("title", required=False)
_SCHEMA = Schema((_ID, _VECTORS, _TEXT, _TITLE), headerless=(("id", "text"),))

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Columns:
    """The columns that a user has named. Any left as None is found by its usual names."""

    id: str | None = None
    text: str | None = None
    title: str | None = None  # empty for none, which leaves a title column to the metadata

    def schema(self) -> Schema:
        id_, text, title = (
            replace(column, chosen=getattr(self, column.name), flag=f"--{column.name}-column")
            for column in (_ID, _TEXT, _TITLE)
        )
        titles = () if self.title == "" else (title,)
        return replace(_SCHEMA, columns=(id_, _VECTORS, text, *titles))


@dataclass(slots=True)
class Row:
    document: Document
    path: File
    line: int


def read_documents(
    paths: Sequence[str | File],
    columns: Columns | None = None,
    on_bad_row: Callable[[BadRow], None] = refuse,
    with_vectors: bool = False,
) -> Iterator[Row]:
    """Yield the documents in files, folders, globs and URLs. Repeated ids are the caller's to find.

    A bad row is left out if `on_bad_row` returns. Without `columns`, no error names their flags.
    """
    for source in find_sources(paths):
        yield from read_source(source, columns, Scan(on_bad_row), with_vectors)


def read_source(
    source: CorpusFile, columns: Columns | None, scan: Scan, with_vectors: bool = False
) -> Iterator[Row]:
    if source.is_text:
        try:
            yield checked_row(_text_document(source), source.path, 1)
        except BadRow as row:
            scan.reject(row)
        return
    record = None
    for record in read_records(source.path, columns.schema() if columns else _SCHEMA, scan):
        if not with_vectors and _vectors(record) is not None:
            raise record.error(
                "the row has vectors, which only `latefleet upsert` reads from a table; save them "
                "as a vectors folder and build from that, or remove or rename the column"
            )
        try:
            yield checked_row(_table_document(record), record.path, record.line)
        except BadRow as row:
            scan.reject(row)
    if record is None and scan.stop is None:
        log.warning("%r holds no documents", str(source.path))


def checked_row(document: Document, path: File, line: int) -> Row:
    try:
        return Row(check_document(document), path, line)
    except InvalidArgument as error:
        raise BadRow(path, line, str(error)) from None


def _text_document(source: CorpusFile) -> Document:
    if source.name != source.name.encode(errors="replace").decode():
        raise BadRow(source.path, 1, "the file's name is not UTF-8; rename it")
    lines, characters = [], 0
    for number, line in read_lines(source.path):
        characters += len(line)
        if characters > MAX_ROW_CHARACTERS:
            raise BadRow(source.path, number, too_long("the file"))
        lines.append(line.rstrip("\r\n"))
    return Document(source.name, "\n".join(lines).strip())


def _table_document(record: Record) -> Document:
    text = f"{record.text('title')} {record.text('text')}".strip()
    return Document(record.id("id"), text, _metadata(record), _vectors(record))


def _vectors(record: Record) -> Any:
    return None if (vectors := record.values.get("vectors")) == "" else vectors


def _metadata(record: Record) -> dict[str, Any]:
    """The remaining columns, and beside them the members of an object called metadata."""
    fields = dict(record.others)
    if isinstance(fields.get("metadata"), dict | None):
        nested = fields.pop("metadata", None) or {}
        for name in nested:
            if name in fields and fields[name] != nested[name]:
                raise record.error(f"{excerpt(name)} is both a column and in metadata; rename one")
        fields |= nested
    return fields
