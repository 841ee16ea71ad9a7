"""Streams the documents of a corpus, each with its file and line."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import check_document
from latefleet.corpus.column_types import ColumnType
from latefleet.corpus.columns import Column, Schema, excerpt
from latefleet.corpus.files import File
from latefleet.corpus.lines import MAX_ROW_CHARACTERS, BadRow, Scan, read_lines, refuse, too_long
from latefleet.corpus.records import Record, read_records
from latefleet.corpus.sources import CorpusFile, find_sources
from latefleet.corpus.vectors import VectorsFolder, normalized

_ID = Column("id", ("doc_id", "document_id", "docno", "pid", "passage_id", "corpus_id"))
_VECTORS = Column("vectors", required=False)
_TEXT = Column(
    "text", ("contents", "content", "body", "passage", "document", "abstract"), unless="vectors"
)
_TITLE = Column("title", required=False)
_SCHEMA = Schema((_ID, _VECTORS, _TEXT, _TITLE), headerless=(("id", "text"),))
_PEEKED_ROWS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Columns:
    """How a user wants columns read. One left as None is found by its usual names."""

    id: str | None = None
    text: str | None = None
    title: str | None = None  # empty for none, which leaves a title column to the metadata
    vectors: str | None = None  # empty for none, likewise
    types: tuple[str, ...] = ()  # each is NAME=TYPE
    normalize: bool = False  # scale vectors to length 1, and drop rows of zeros

    def __post_init__(self) -> None:
        self.column_types()  # refuses a malformed one before anything is read

    def column_types(self) -> list[ColumnType]:
        return list(map(ColumnType, self.types))

    def schema(self, needs_text: bool = True) -> Schema:
        columns = (_ID, _VECTORS, replace(_TEXT, required=needs_text), _TITLE)
        named = (
            replace(column, chosen=getattr(self, column.name), flag=f"--{column.name}-column")
            for column in columns
        )
        kept = (each for each in named if each.chosen != "" or each.name in ("id", "text"))
        return replace(_SCHEMA, columns=tuple(kept))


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
    record, schema = None, columns.schema() if columns else _SCHEMA
    columns = columns or Columns()
    for record in read_records(source.path, schema, scan, columns.column_types()):
        if not with_vectors and _vectors(record) is not None:
            raise record.error(
                "the row has vectors, which this command does not read; remove or rename the column"
            )
        try:
            yield table_row(record, columns.normalize)
        except BadRow as row:
            scan.reject(row)
    if record is None and scan.stop is None:
        log.warning("%r holds no documents", str(source.path))


def given_dim(sources: Sequence[CorpusFile], columns: Columns | None) -> int | None:
    """The dimension of the vectors in a corpus's first rows, if they have any."""
    scan = Scan(lambda row: None)
    rows = (row for source in sources[:1] for row in read_source(source, columns, scan, True))
    with suppress(InvalidArgument):  # reading the corpus will report it
        for row in islice(rows, _PEEKED_ROWS):
            if (vectors := row.document.vectors) is not None and len(vectors):
                return vectors.shape[1]
    return None


def read_folder(
    folder: VectorsFolder, columns: Columns | None, with_vectors: bool = False
) -> Iterator[Row]:
    """A vectors folder's documents. A row cannot be skipped, since the vectors would shift."""
    columns, matrices = columns or Columns(), folder.matrices()
    if not folder.tables and columns != Columns(normalize=columns.normalize):
        raise InvalidArgument(
            f"{folder.path} is a vectors folder with no table, and so has no columns to name"
        )
    numbered = enumerate(folder.ids(), 1)
    rows = (Row(Document(id_), folder.path / "ids.txt", number) for number, id_ in numbered)
    try:
        for at, row in enumerate(_folder_table(folder, columns) if folder.tables else rows):
            if with_vectors:
                try:
                    vectors = _unit_vectors(next(matrices).astype(np.float32), columns.normalize)
                except InvalidArgument as error:
                    raise InvalidArgument(f"{folder.path}, document {at}: {error}") from None
                row.document = replace(row.document, vectors=vectors)
            yield row
    except BadRow as row:
        raise InvalidArgument(str(row)) from None


def _folder_table(folder: VectorsFolder, columns: Columns) -> Iterator[Row]:
    schema, types = columns.schema(needs_text=False), columns.column_types()
    records = (each for file in folder.tables for each in read_records(file, schema, None, types))
    count, has_ids = 0, folder.has_ids
    for id_, record in zip(folder.ids(), records, strict=False):
        if _vectors(record) is not None:
            raise record.error("the row has vectors, and so has its folder; keep only one of them")
        row, count = table_row(record, False), count + 1
        if has_ids and row.document.id != id_:
            raise record.error(
                f"the id is {excerpt(row.document.id)}, but line {count} of ids.txt has "
                f"{excerpt(id_)}; put the rows in the order of the vectors"
            )
        yield row
    if (count := count + sum(1 for _ in records)) != folder.documents:
        raise InvalidArgument(
            f"{folder.path} has vectors for {folder.documents:,} documents, and {count:,} rows in "
            f"{excerpt([file.name for file in folder.tables], 200)}; give each document one row"
        )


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
    folders = [str(folder) for folder in reversed(PurePosixPath(source.name).parents)][1:]
    metadata = {"path": source.name, "folder": folders[-1] if folders else "", "folders": folders}
    return Document(source.name, "\n".join(lines).strip(), metadata)


def table_row(record: Record, normalize: bool) -> Row:
    id_, text = record.values["id"], record.values.get("text", "")
    # A row with only the fields of a document, as `export` writes it, is taken as it is.
    types = [*map(type, (id_, text, *record.others.values()))]
    if types != [str, str, dict] or "metadata" not in record.others or "title" in record.values:
        title = " ".join(record.text("title").splitlines())  # passages carry the first line
        id_, text = record.id("id"), f"{title}\n{record.text('text')}".strip()
    row = checked_row(
        Document(id_, text, _metadata(record), _vectors(record)), record.path, record.line
    )
    if (vectors := row.document.vectors) is not None:
        try:
            row.document = replace(row.document, vectors=_unit_vectors(vectors, normalize))
        except InvalidArgument as error:
            raise record.error(str(error)) from None
    return row


def _unit_vectors(vectors: np.ndarray, normalize: bool) -> np.ndarray:
    from latefleet.codec.codebook import check_unit_vectors  # brings in numba

    try:
        check_unit_vectors(vectors := normalized(vectors) if normalize else vectors)
    except InvalidArgument as error:
        fix = ", as --normalize-vectors does" if np.isfinite(vectors).all() else ""
        raise InvalidArgument(f"{error}{fix}") from None
    return vectors


def _vectors(record: Record) -> Any:
    vectors = record.values.get("vectors")
    if isinstance(vectors, str | list) and not vectors:  # an empty list has no dimension
        return None if vectors == "" else np.zeros((0, 1), np.float32)
    return vectors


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
