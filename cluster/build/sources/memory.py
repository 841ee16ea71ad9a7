"""A corpus of Python objects: strings, dicts or Documents, or the rows of a DataFrame."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cluster.build.sources.stream import PART_BYTES, CheckedStream
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import size_of
from latefleet.corpus.documents import Columns, table_row
from latefleet.corpus.lines import BadRow, Scan
from latefleet.corpus.parquet import ROW_LABELS
from latefleet.corpus.records import to_records
from latefleet.storage.checksums import new_hash


class SpooledDocuments(CheckedStream):
    """Reads the documents once, into files in `folder`, so an iterator need not fit in memory."""

    label = "the given documents"

    def __init__(self, documents: Iterable[Any], columns: Columns, folder: Path) -> None:
        self._folder, self._firsts = folder, [0]  # each part's first position
        part: list[Document | InvalidArgument] = []
        digest, size = new_hash(), 0
        for position, given in enumerate(_items(documents)):
            if size >= PART_BYTES:
                self._save(part)
                self._firsts.append(position)
                part, size = [], 0
            try:
                part.append(document := _document(given, position, columns))
            except BadRow as row:
                part.append(InvalidArgument(row.cause))
                continue
            digest.update(repr((position, document.id, document.text, document.metadata)).encode())
            if document.vectors is not None and len(document.vectors):
                digest.update(document.vectors.tobytes())
                self.dim = self.dim or document.vectors.shape[1]
            size += size_of(document)
        self._save(part)
        self.name, self.parts = digest.hexdigest(), len(self._firsts)

    def documents(self, part: int) -> Iterable[Any]:
        return pickle.loads((self._folder / str(part)).read_bytes())

    def is_visible(self) -> bool:
        return self._folder.is_dir()

    def place(self, part: int, position: int) -> str:
        return f"document {self._firsts[part] + position}"

    def _save(self, part: list[Document | InvalidArgument]) -> None:
        (self._folder / str(len(self._firsts) - 1)).write_bytes(pickle.dumps(part))


def _items(documents: Iterable[Any]) -> Iterator[Any]:
    if not (hasattr(documents, "__arrow_c_stream__") and hasattr(documents, "columns")):
        yield from documents
        return
    import pyarrow

    try:
        for batch in pyarrow.RecordBatchReader.from_stream(documents):
            kept = batch.drop_columns([ROW_LABELS] if ROW_LABELS in batch.schema.names else [])
            for start in range(0, len(kept), 1024):
                yield from kept.slice(start, 1024).to_pylist()
    except pyarrow.ArrowException as error:
        raise InvalidArgument(
            f"cannot read the DataFrame ({error}); give its rows as a list of dicts"
        ) from None


def _document(given: Any, position: int, columns: Columns) -> Document:
    """Reads it as the row of a table. Its position is its id, unless it has one."""
    path = Path()  # the caller says where a fault is
    if isinstance(given, str):
        given, columns = Document(str(position), given), Columns()
    if isinstance(given, Document):
        given = {key: getattr(given, key) for key in ("id", "text", "metadata", "vectors")}
        columns = Columns(normalize=columns.normalize)
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        cause = f"it must be a string, a Document or a dict with named fields, not {given!r:.60}"
        raise BadRow(path, position, cause)
    fields, schema = dict(given), columns.schema()
    if columns.id is None and not schema.columns[0].matches(fields):
        fields["id"] = str(position)
    [record] = to_records(path, iter([(position, fields)]), schema, Scan())
    return table_row(record, columns.normalize).document
