"""The rows of a JSON Lines, TSV, CSV or Parquet file, whatever they describe."""

import json
import math
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.writes import MAX_ID_CHARACTERS
from latefleet.corpus.columns import Schema, assign, excerpt
from latefleet.corpus.delimited import read_csv, read_tsv
from latefleet.corpus.files import File, stamp_of
from latefleet.corpus.lines import BadRow, Scan, check_encoding, unchecked_lines

Fields = Iterator[tuple[int, dict[str, Any]]]  # line, and column name to value

_PARQUET_BATCH_ROWS = 1024
_CONVERTED_TYPES = re.compile("float|double|map<|json")  # in the name of an Arrow type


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
        if value is not None and type(value) not in (str, int, uuid.UUID):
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
        if type(value) not in (str, int):
            raise self.error(f"the {name} must be a string, not {excerpt(value)}")
        return str(value).strip()


def format_of(path: File) -> str:
    """The suffix that names a file's format, in lower case, looking through gzip."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_divisible(path: File) -> bool:
    """Whether it can be read in byte ranges. Gzip cannot seek, and CSV may quote line breaks."""
    return path.suffix.lower() in TABLE_READERS.keys() - {".csv"}


def read_records(path: File, schema: Schema, scan: Scan | None = None) -> Iterator[Record]:
    scan = scan or Scan()
    reader = TABLE_READERS.get(format_of(path))
    if reader is None:
        raise InvalidArgument(
            f"cannot tell the format of {path}; its name must end in {', '.join(TABLE_READERS)}"
        )
    return to_records(path, reader(path, schema, scan), schema, scan)


def to_records(path: File, rows: Fields, schema: Schema, scan: Scan) -> Iterator[Record]:
    for line, fields in rows:
        try:
            assigned = assign(schema, tuple(fields))
        except InvalidArgument as error:
            scan.reject(BadRow(path, line, str(error)))
            continue
        values = {role: fields.pop(name) for role, name in assigned.items()}
        yield Record(path, line, values, fields)


def _read_json_lines(path: File, schema: Schema, scan: Scan) -> Fields:
    for number, line in unchecked_lines(path, scan):
        try:
            if line.strip():
                yield number, _json_row(path, number, line)
        except BadRow as row:
            scan.reject(row)


def _json_row(path: File, number: int, line: str) -> dict[str, Any]:
    advice = "write one JSON object a line (jq -c '.[]' does that to an array)"
    check_encoding(path, number, line)
    try:
        value = _DECODER.decode(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}, column {error.colno}); {advice}"
        raise BadRow(path, number, cause) from None
    except UnicodeEncodeError:
        cause = "a \\u escape is half of a surrogate pair; complete or remove it"
        raise BadRow(path, number, cause) from None
    except (ValueError, RecursionError) as error:
        raise BadRow(path, number, str(error)) from None
    if not isinstance(value, dict):
        raise BadRow(path, number, f"not a JSON object; {advice}")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {excerpt(name)} appears twice; keep one")
        fields[name] = value
    return fields


# Python writes a missing value as NaN, which JSON lacks.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)


def _read_parquet(path: File, schema: Schema, scan: Scan) -> Fields:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as stored:
            file = pq.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
            names = [name for name in file.schema_arrow.names if name != "__index_level_0__"]
            _object([(name, None) for name in names])  # refuses a name that comes twice
            vectors = assign(schema, tuple(names)).get("vectors")
            converted = [
                (column.name, column.type)
                for column in map(file.schema_arrow.field, names)
                if column.name != vectors and _CONVERTED_TYPES.search(str(column.type))
            ]
            groups = list(range(file.num_row_groups))
            if scan.stop is not None:  # as if the row groups were of one size
                size = stamp_of(path).size
                groups = [n for n in groups if scan.start <= n * size // len(groups) < scan.stop]
            for group in groups:
                for batch in file.iter_batches(_PARQUET_BATCH_ROWS, [group], names, False):
                    for row in batch.to_pylist():
                        scan.lines += 1
                        row |= {name: _as_saved(row[name], kind) for name, kind in converted}
                        yield scan.lines, row
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {path} as a Parquet table: {error}") from None


def _as_saved(value: Any, kind: Any) -> Any:
    """Restores a value that Arrow gives oddly: a map as pairs, JSON as text, 0.1 as 0.100000001."""
    if isinstance(value, float):
        return np.dtype(f"f{kind.byte_width}").type(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _as_saved(each, kind.field(key).type) for key, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return _object([(str(key), _as_saved(each, kind.item_type)) for key, each in value])
    if isinstance(value, list):
        return [_as_saved(each, kind.value_type) for each in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return _DECODER.decode(value)
    return value


TABLE_READERS: dict[str, Callable[[File, Schema, Scan], Fields]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json_lines,
    ".tsv": read_tsv,
    ".csv": read_csv,
    ".parquet": _read_parquet,
}
