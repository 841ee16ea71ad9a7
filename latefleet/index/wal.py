"""Files of written rows. Each is one safetensors file, so that a write syncs or uploads once."""

import uuid

import numpy as np
import safetensors.numpy

from latefleet.codec.codebook import Codebook
from latefleet.index.manifest import CHANGES, WalFile
from latefleet.index.rows import Rows
from latefleet.storage.checksums import FileRecord, checked_file
from latefleet.storage.store import Store


def write_wal(store: Store, rows: Rows, generation: int) -> WalFile:
    """A row of generation 0 has that of the record, so the file outlasts a lost commit."""
    arrays = {name: np.ascontiguousarray(each) for name, each in rows.arrays.items() if each.size}
    content, key = safetensors.numpy.save(arrays), new_wal_key(generation, "safetensors")
    store.write(key, content)
    return WalFile(key, FileRecord.of(content), generation, rows.count, len(rows["codes"]))


def read_wal(store: Store, record: WalFile, codebook: Codebook) -> Rows:
    arrays = safetensors.numpy.load_file(checked_file(store, record.path, record.file))
    arrays["generations"][arrays["generations"] == 0] = record.generation
    return Rows(arrays, codebook)


def new_wal_key(generation: int, suffix: str) -> str:
    """Clean-up spares the file for as long as it keeps that generation."""
    return f"{CHANGES}/{generation}-{uuid.uuid4().hex}.{suffix}"
