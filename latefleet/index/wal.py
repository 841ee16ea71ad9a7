"""The write-ahead log. Each file is in safetensors format, so a write syncs or uploads once."""

import uuid
from dataclasses import replace

import numpy as np
import safetensors.numpy

from latefleet.index.manifest import CHANGES, ChangesFile
from latefleet.index.rows import Rows
from latefleet.storage.checksums import FileRecord, checked_file
from latefleet.storage.store import Store


def write_wal(store: Store, rows: Rows, generation: int) -> ChangesFile:
    """Rows of generation 0 take the manifest record's, so a retried commit can reuse the file."""
    arrays = {name: np.ascontiguousarray(each) for name, each in rows.arrays.items() if each.size}
    record = write_file(store, safetensors.numpy.save(arrays), generation, "safetensors")
    return replace(record, rows=rows.count, vectors=len(rows["codes"]))


def read_wal(store: Store, record: ChangesFile) -> dict[str, np.ndarray]:
    arrays = safetensors.numpy.load_file(checked_file(store, record.path, record.file))
    arrays["generations"][arrays["generations"] == 0] = record.generation
    return arrays


def write_file(store: Store, content: bytes, generation: int, suffix: str) -> ChangesFile:
    store.write(key := new_wal_key(generation, suffix), content)
    return ChangesFile(key, FileRecord.of(content), generation)


def new_wal_key(generation: int, suffix: str) -> str:
    """The key starts with a generation. Clean-up keeps the file while it keeps that generation."""
    return f"{CHANGES}/{generation}-{uuid.uuid4().hex}.{suffix}"
