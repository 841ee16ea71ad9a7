"""Writes documents as JSON Lines or Parquet, in bounded memory."""

import gzip
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document

Writer = Callable[[Iterable[Document], IO[bytes]], int]  # returns how many it wrote

_GROUP_DOCUMENTS, _GROUP_BYTES = 2**16, 2**26  # of a Parquet row group
# Metadata is JSON, since documents need not agree on their fields or on those fields' types.
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "metadata": pa.json_(),
        "vectors": pa.list_(pa.list_(pa.float32())),
    }
)
_dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def writer_for(path: Path) -> Writer:
    writers = {".jsonl": _write_lines, ".jsonl.gz": _write_gzipped, ".parquet": _write_parquet}
    for ending, writer in writers.items():
        if path.name.lower().endswith(ending):
            return writer
    raise InvalidArgument(f"the name of {path} must end in one of {', '.join(writers)}")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file gets its name only when it is whole, so a part is never taken for all."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _write_lines(documents: Iterable[Document], file: Any) -> int:
    count = 0
    for each in documents:
        row = {"id": each.id, "text": each.text, "metadata": each.metadata}
        if each.vectors is not None:
            row["vectors"] = each.vectors.astype(float).round(7).tolist()
        file.write(f"{_dump(row)}\n".encode())
        count += 1
    return count


def _write_gzipped(documents: Iterable[Document], file: IO[bytes]) -> int:
    with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
        return _write_lines(documents, compressed)


def _write_parquet(documents: Iterable[Document], file: IO[bytes]) -> int:
    count = 0
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        for group in _row_groups(documents):
            *strings, vectors = zip(*group, strict=True)
            writer.write_table(pa.table([*strings, _nested(vectors)], _SCHEMA.names).cast(_SCHEMA))
            count += len(group)
    return count


def _row_groups(documents: Iterable[Document]) -> Iterator[list[tuple]]:
    group, size = [], 0
    for each in documents:
        group.append((each.id, each.text, metadata := _dump(each.metadata), each.vectors))
        size += len(each.text) + len(metadata) + getattr(each.vectors, "nbytes", 0)
        if len(group) == _GROUP_DOCUMENTS or size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _nested(matrices: Iterable[np.ndarray | None]) -> pa.Array:
    return pa.array([None if each is None else list(each) for each in matrices], _SCHEMA[3].type)
