"""Streams the documents of a corpus, each with the place it came from."""

import datetime
import decimal
import logging
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latefleet.corpus.columns import Column, Schema, excerpt
from latefleet.corpus.lines import MAX_ROW_CHARACTERS, BadRow, read_lines, too_long
from latefleet.corpus.records import Record, read_records
from latefleet.corpus.sources import Source, find_sources
from latefleet.errors import InvalidArgument
from latefleet.results import Document

MAX_METADATA_DEPTH = 16

_SCHEMA = Schema(
    columns=(
        Column("id", ("doc_id", "document_id", "docno", "pid", "passage_id", "corpus_id")),
        Column("text", ("contents", "content", "body", "passage", "document", "abstract")),
        Column("title", required=False),
    ),
    headerless=(("id", "text"),),
)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Row:
    document: Document
    path: Path
    line: int


def read_documents(paths: Sequence[Path]) -> Iterator[Row]:
    """Yield the documents in files, folders and globs. Repeated ids are the caller's to find."""
    sources = find_sources(paths)
    if len(sources) == 1 and sources[0].is_text:
        log.warning("Reading %r as one document; a table needs .tsv or .csv", sources[0].name)
    for source in sources:
        if source.is_text:
            yield Row(_text_document(source), source.path, 1)
            continue
        record = None
        for record in read_records(source.path, _SCHEMA):
            yield Row(_table_document(record), record.path, record.line)
        if record is None:
            log.warning("%r holds no documents", str(source.path))


def _text_document(source: Source) -> Document:
    if source.name != source.name.encode(errors="replace").decode():
        raise InvalidArgument(f"the file name {source.name!r} is not UTF-8; rename it")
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
