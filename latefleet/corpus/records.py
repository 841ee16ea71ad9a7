"""The rows of a JSON, TSV, CSV or Parquet file, whatever they describe."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.writes import MAX_ID_CHARACTERS
from latefleet.corpus.column_types import ColumnType
from latefleet.corpus.columns import Fields, Schema, assign, excerpt
from latefleet.corpus.delimited import read_csv, read_tsv
from latefleet.corpus.files import File, format_of
from latefleet.corpus.json_rows import read_json
from latefleet.corpus.lines import BadRow, Scan
from latefleet.corpus.parquet import read_parquet


@dataclass(slots=True)
class Record:
    path: File
    line: int
    values: dict[str, Any]  # by the schema's names
    others: dict[str, Any]  # the remaining columns, by their names in the file

    def error(self, cause: str) -> BadRow:
        return BadRow(self.path, self.line, cause)

    def id(self, name: str) -> str:
        value = self.values[name]
        if value is not None and not (_is_text(value) or isinstance(value, uuid.UUID)):
            raise self.error(f"the {name} {excerpt(value)} must be a string or an integer")
        if value is None or not (text := str(value).strip()):
            raise self.error(f"the {name} is empty; give every row one")
        if len(text) > MAX_ID_CHARACTERS:
            raise self.error(f"the {name} passes the limit of {MAX_ID_CHARACTERS:,} characters")
        return text

    def text(self, name: str) -> str:
        value = self.values.get(name)
        if value is None:
            return ""
        if not _is_text(value):
            raise self.error(f"the {name} must be a string, not {excerpt(value)}")
        return str(value).strip()


def _is_text(value: object) -> bool:
    """NumPy's strings and integers count, since a notebook's rows often hold them."""
    return type(value) in (str, int) or isinstance(value, np.str_ | np.integer)


def is_divisible(path: File) -> bool:
    """Whether it can be read in byte ranges. Gzip cannot seek, and CSV may quote line breaks."""
    return path.suffix.lower() in TABLE_READERS.keys() - {".csv"}


def read_records(
    path: File, schema: Schema, scan: Scan | None = None, types: Sequence[ColumnType] = ()
) -> Iterator[Record]:
    scan = scan or Scan()
    reader = TABLE_READERS.get(format_of(path))
    if reader is None:
        raise InvalidArgument(
            f"cannot tell the format of {path}; its name must end in {', '.join(TABLE_READERS)}"
        )
    rows = reader(path, schema, scan)
    if types:  # only in JSON can a row lack a column
        rows = _typed(path, rows, types, reader is not read_json, scan)
    return to_records(path, rows, schema, scan)


def _typed(
    path: File, rows: Fields, types: Sequence[ColumnType], are_required: bool, scan: Scan
) -> Fields:
    for line, fields in rows:
        try:
            for each in types:
                each.convert(fields, are_required)
        except InvalidArgument as error:
            raise BadRow(path, line, str(error)) from None
        except ValueError as error:
            scan.reject(BadRow(path, line, str(error)))
        else:
            yield line, fields


def to_records(path: File, rows: Fields, schema: Schema, scan: Scan) -> Iterator[Record]:
    for line, fields in rows:
        try:
            assigned = assign(schema, tuple(fields))
        except InvalidArgument as error:
            scan.reject(BadRow(path, line, str(error)))
            continue
        values = {role: fields.pop(name) for role, name in assigned.items()}
        yield Record(path, line, values, fields)


TABLE_READERS: dict[str, Callable[[File, Schema, Scan], Fields]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".tsv": read_tsv,
    ".csv": read_csv,
    ".parquet": read_parquet,
}
