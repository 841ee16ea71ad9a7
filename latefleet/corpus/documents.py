"""Streams the documents of a corpus, each with the place it came from."""

import datetime
import decimal
import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from latefleet.corpus.columns import Column, Schema, excerpt
from latefleet.corpus.files import File
from latefleet.corpus.lines import MAX_ROW_CHARACTERS, BadRow, Scan, read_lines, refuse, too_long
from latefleet.corpus.records import Record, read_records
from latefleet.corpus.sources import Source, find_sources
from latefleet.results import Document
from latefleet.writes import MAX_METADATA_DEPTH

_COLUMNS = (
    Column("id", ("doc_id", "document_id", "docno", "pid", "passage_id", "corpus_id")),
    Column("text", ("contents", "content", "body", "passage", "document", "abstract")),
    Column("title", required=False),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Columns:
    """The columns that a user has named. The usual names are looked for in place of the others."""

    id: str | None = None
    text: str | None = None
    title: str | None = None  # empty for none, which leaves a title column to the metadata

    def schema(self) -> Schema:
        columns = (
            replace(column, chosen=getattr(self, column.name), flag=f"--{column.name}-column")
            for column in _COLUMNS
            if column.required or self.title != ""
        )
        return Schema(tuple(columns), headerless=(("id", "text"),))


@dataclass(slots=True)
class Row:
    document: Document
    path: File
    line: int


def read_documents(
    paths: Sequence[str | File],
    columns: Columns | None = None,
    on_bad_row: Callable[[BadRow], None] = refuse,
) -> Iterator[Row]:
    """Yield the documents in files, folders, globs and URLs. Repeated ids are the caller's to find.

    A bad row is left out if `on_bad_row` returns.
    """
    for source in find_sources(paths):
        yield from read_source(source, columns or Columns(), Scan(on_bad_row))


def read_source(source: Source, columns: Columns, scan: Scan) -> Iterator[Row]:
    if source.is_text:
        try:
            yield Row(_text_document(source), source.path, 1)
        except BadRow as row:
            scan.reject(row)
        return
    record = None
    for record in read_records(source.path, columns.schema(), scan):
        try:
            yield Row(_table_document(record), record.path, record.line)
        except BadRow as row:
            scan.reject(row)
    if record is None and scan.stop is None:
        log.warning("%r holds no documents", str(source.path))


def _text_document(source: Source) -> Document:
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
    if len(text) > MAX_ROW_CHARACTERS:
        raise record.error(too_long("the text"))
    return Document(record.id("id"), text, _metadata(record))


def _metadata(record: Record) -> dict[str, Any]:
    """The remaining columns, and beside them the members of an object called metadata."""
    fields = dict(record.others)
    if isinstance(fields.get("metadata"), dict | None):
        nested = fields.pop("metadata", None) or {}
        for name in nested:
            if name in fields and fields[name] != nested[name]:
                raise record.error(f"{excerpt(name)} is both a column and in metadata; rename one")
        fields |= nested
    return {name: _as_json(value, record, name, 0) for name, value in fields.items()}


def _as_json(value: object, record: Record, column: str, depth: int) -> Any:
    if depth > MAX_METADATA_DEPTH:
        raise record.error(f"{excerpt(column)} nests more than {MAX_METADATA_DEPTH} levels deep")
    match value:
        case None | str() | int():
            return value
        case float() | decimal.Decimal():
            return float(value) if math.isfinite(value) else None
        case datetime.date() | datetime.time():
            return value.isoformat()
        case uuid.UUID():
            return str(value)
        case dict():
            return {key: _as_json(each, record, column, depth + 1) for key, each in value.items()}
        case list() | tuple():
            return [_as_json(each, record, column, depth + 1) for each in value]
    kind = type(value).__name__
    raise record.error(f"{excerpt(column)} holds {kind}, which metadata cannot; drop the column")
