"""Rows of Parquet files."""

import math
import re
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.columns import Fields, Schema, assign
from latefleet.corpus.files import File, stamp_of
from latefleet.corpus.json_rows import decode, distinct_keys
from latefleet.corpus.lines import Scan

ROW_LABELS = "__index_level_0__"  # the column that pandas makes of an index with no name
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**22
_CONVERTED_TYPES = re.compile("float|double|map<|json")  # in the name of an Arrow type


def read_parquet(path: File, schema: Schema, scan: Scan) -> Fields:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as stored:
            file = pq.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
            names = [name for name in file.schema_arrow.names if name != ROW_LABELS]
            distinct_keys([(name, None) for name in names])  # refuses a name that comes twice
            vectors = assign(schema, tuple(names)).get("vectors")
            others = [name for name in names if name != vectors]
            converted = [
                (column.name, column.type)
                for column in map(file.schema_arrow.field, others)
                if _CONVERTED_TYPES.search(str(column.type))
            ]
            groups = list(range(file.num_row_groups))
            if scan.stop is not None:  # as if the row groups were of one size
                size = stamp_of(path).size
                groups = [n for n in groups if scan.start <= n * size // len(groups) < scan.stop]
            for group in groups:
                about = file.metadata.row_group(group)
                fitting = _BATCH_BYTES * about.num_rows // (about.total_byte_size + 1)
                size = min(fitting + 1, _BATCH_ROWS)
                for batch in file.iter_batches(size, [group], names, False):
                    matrices = _matrices(batch[vectors]) if vectors else []
                    for at, row in enumerate(batch.select(others).to_pylist()):
                        scan.lines += 1
                        row |= {name: _as_saved(row[name], kind) for name, kind in converted}
                        row |= {vectors: matrices[at]} if vectors else {}
                        yield scan.lines, row
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {path} as a Parquet table: {error}") from None


def _matrices(column: Any) -> list[Any]:
    """Each row's vectors, as arrays. Anything irregular stays in lists, to be refused by row."""
    import pyarrow as pa

    if isinstance(column.type, pa.FixedShapeTensorType):
        return [each.to_numpy() if each.is_valid else None for each in column]
    rows = column.flatten() if hasattr(column, "value_lengths") else None
    if rows is None or not hasattr(rows, "value_lengths"):
        return column.to_pylist()
    values, widths = rows.flatten(), rows.value_lengths().unique()
    if len(widths) != 1 or rows.null_count or not pa.types.is_floating(values.type):
        return column.to_pylist()
    flat = values.to_numpy(zero_copy_only=False).reshape(len(rows), widths[0].as_py())
    ends = np.cumsum(column.value_lengths().fill_null(0).to_numpy())
    pairs = zip(np.split(flat, ends[:-1]), column.is_valid().to_pylist(), strict=True)
    return [matrix if is_valid else None for matrix, is_valid in pairs]


def _as_saved(value: Any, kind: Any) -> Any:
    """Restores a value that Arrow gives oddly: a map as pairs, JSON as text, 0.1 as 0.100000001."""
    if isinstance(value, float):
        return np.dtype(f"f{kind.byte_width}").type(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _as_saved(each, kind.field(key).type) for key, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return distinct_keys([(str(key), _as_saved(each, kind.item_type)) for key, each in value])
    if isinstance(value, list):
        return [_as_saved(each, kind.value_type) for each in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return decode(value)
    return value
