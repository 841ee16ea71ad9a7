"""Immutable Zarr v3 groups in which each array is one uncompressed chunk.

Such a chunk is the array's raw bytes, so it is written as a stream and read by mapping it. Zarr
writes only the metadata: its own reads would turn a missing chunk into zeros, and its own writes
skip an all-zero chunk, need the whole array in memory, and sync nothing.
"""

import json
import math
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from latefleet.storage.checksums import FileRecord, check_size, checked_file, new_hash
from latefleet.storage.durable import sync
from latefleet.storage.store import Store


@dataclass(frozen=True, slots=True)
class ArrayRecord:
    dtype: str  # a Zarr data type, stored little-endian
    shape: tuple[int, ...]

    def chunk_key(self, name: str) -> str | None:
        """Where the array's bytes are in its group. An array with no elements has no chunk."""
        if math.prod(self.shape) == 0:
            return None
        return "/".join([name, "c", *"0" * len(self.shape)])

    def view(self, content: bytes | mmap.mmap) -> np.ndarray:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        return np.frombuffer(content, dtype.str).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class ZarrGroup:
    path: str  # from the index's root
    arrays: dict[str, ArrayRecord]
    files: dict[str, FileRecord]  # by key within the group

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ZarrGroup":
        arrays, files = stored["arrays"], stored["files"]
        for key in (stored["path"], *files):
            check_key(key)
        return cls(
            stored["path"],
            {name: ArrayRecord(a["dtype"], tuple(a["shape"])) for name, a in arrays.items()},
            {key: FileRecord(file["size"], file["checksum"]) for key, file in files.items()},
        )

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    def keyed_files(self) -> dict[str, FileRecord]:
        return {f"{self.path}/{key}": record for key, record in self.files.items()}

    def map_array(self, store: Store, name: str) -> np.ndarray:
        """One array, checksummed, as a read-only view of its mapped file."""
        record = self.arrays[name]
        key = record.chunk_key(name)
        content: bytes | mmap.mmap = b""
        if key is not None:
            with checked_file(store, f"{self.path}/{key}", self.files[key]).open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return record.view(content)

    def map_arrays(self, store: Store) -> dict[str, np.ndarray]:
        """Every array, once all of the group's files have passed their checksums."""
        chunks = {record.chunk_key(name) for name, record in self.arrays.items()}
        for key, record in self.files.items():
            if key not in chunks:
                checked_file(store, f"{self.path}/{key}", record)
        return {name: self.map_array(store, name) for name in self.arrays}


def check_key(key: str) -> str:
    if key.startswith("/") or ".." in key.split("/"):
        raise ValueError(f"{key!r} leads out of the index")
    return key


def stage_group(staging: Path, name: str, arrays: Mapping[str, Iterable[np.ndarray]]) -> ZarrGroup:
    """Write a file under `staging` for each array, which comes as blocks of its rows."""
    (staging / name).mkdir()
    group = ZarrGroup(name, {}, {})
    for array, blocks in arrays.items():
        group.arrays[array], chunk = _write_chunk(staging / name / array, blocks)
        if key := group.arrays[array].chunk_key(array):
            group.files[key] = chunk
    sync(staging / name)
    return group


def _write_chunk(path: Path, blocks: Iterable[np.ndarray]) -> tuple[ArrayRecord, FileRecord]:
    digest = new_hash()
    record: ArrayRecord | None = None
    with path.open("xb") as file:
        for block in blocks:
            shape = block.shape
            if record is not None:
                assert (block.dtype.name, shape[1:]) == (record.dtype, record.shape[1:])
                shape = (record.shape[0] + shape[0], *shape[1:])
            record = ArrayRecord(block.dtype.name, shape)
            raw = np.ascontiguousarray(block, block.dtype.newbyteorder("<")).reshape(-1).data
            digest.update(raw)
            file.write(raw)
        size = file.tell()
    assert record is not None, "an array needs one block, even an empty one, to give its type"
    sync(path)
    return record, FileRecord(size, digest.hexdigest())


def publish_group(
    staging: Path, staged: ZarrGroup, store: Store, kind: str, name: str | None = None
) -> ZarrGroup:
    """Put a staged group into the index under `kind`, with its Zarr metadata.

    By default the group is named after its content. So publishing can be repeated, and can replace
    an older generation's file only with the bytes that it should hold.
    """
    metadata = _zarr_metadata(staged.arrays)
    files = staged.files | {key: FileRecord.of(content) for key, content in metadata.items()}
    files = dict(sorted(files.items()))
    listing = json.dumps({key: asdict(record) for key, record in files.items()})
    name = name or new_hash(listing.encode()).hexdigest()
    group = ZarrGroup(f"{kind}/{name}", staged.arrays, files)
    for key, record in files.items():
        if key in metadata:
            store.write(f"{group.path}/{key}", metadata[key])
        else:
            chunk = staging / staged.path / key.partition("/")[0]
            check_size(chunk, record)
            store.put(f"{group.path}/{key}", chunk)
    return group


def _zarr_metadata(arrays: Mapping[str, ArrayRecord]) -> dict[str, bytes]:
    import zarr  # slow to import, and neither readers nor build workers need it

    documents: dict[str, Any] = {}
    group = zarr.create_group(zarr.storage.MemoryStore(documents), zarr_format=3)
    for name, array in arrays.items():
        chunks = tuple(max(1, length) for length in array.shape)
        group.create_array(
            name, shape=array.shape, dtype=array.dtype, chunks=chunks, compressors=None
        )
    return {key: document.to_bytes() for key, document in documents.items()}
