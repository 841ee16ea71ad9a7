"""Immutable Zarr v3 groups in which each array is one uncompressed chunk.

Such a chunk is the array's raw bytes, so it is written as a stream and read by mapping it. Zarr
writes only the metadata: its own reads would turn a missing chunk into zeros, and its own writes
skip an all-zero chunk, need the whole array in memory, and sync nothing.
"""

import json
import math
import mmap
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latefleet.storage.checksums import FileHasher, FileRecord, check_size, checked_file, new_hash
from latefleet.storage.durable import sync
from latefleet.storage.mapping import MappedFile, check_blocks, in_parallel, map_file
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

    def byte_spans(self, rows: "RowSpans") -> Iterator[tuple[int, int]]:
        width = np.dtype(self.dtype).itemsize * math.prod(self.shape[1:])
        return ((int(start) * width, int(stop) * width) for start, stop in rows)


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
            {key: FileRecord(**file) for key, file in files.items()},
        )

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def keyed_files(self) -> dict[str, FileRecord]:
        return {f"{self.path}/{key}": record for key, record in self.files.items()}

    def map_arrays(self, store: Store) -> dict[str, np.ndarray]:
        """Every array, once all of the group's files have passed their checksums."""
        return MappedGroup(store, self).arrays({})


RowSpans = Iterable[tuple[int, int]]  # the start and stop of some runs of an array's rows


class MappedGroup(Mapping[str, np.ndarray]):
    """A group's arrays as read-only views of its files, checksummed when they are asked for."""

    def __init__(self, store: Store, group: ZarrGroup) -> None:
        self._store, self._group = store, group
        self._files: dict[str, MappedFile | None] = {}  # None for Zarr's metadata
        self._whole: dict[str, np.ndarray] = {}
        self._opening = threading.Lock()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._whole:
            self._whole |= self.parts({name: [(0, self._group.arrays[name].shape[0])]})
        return self._whole[name]

    def __contains__(self, name: object) -> bool:
        return name in self._group.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._group.arrays)

    def __len__(self) -> int:
        return len(self._group.arrays)

    def arrays(self, partial: Mapping[str, RowSpans]) -> dict[str, np.ndarray]:
        """Every array. Of those in `partial`, only the rows that it gives may be read."""
        self._open(self._group.files)
        records = self._group.arrays.items()
        return self.parts({name: partial.get(name, [(0, r.shape[0])]) for name, r in records})

    def parts(self, rows: Mapping[str, RowSpans]) -> dict[str, np.ndarray]:
        """The named arrays at their full size, of which only the given rows may be read."""
        records = {name: self._group.arrays[name] for name in rows}
        keys = {name: key for name, each in records.items() if (key := each.chunk_key(name))}
        self._open(keys.values())
        files = {name: file for name, key in keys.items() if (file := self._files[key])}
        check_blocks({file: records[name].byte_spans(rows[name]) for name, file in files.items()})
        return {
            n: each.view(files[n].content if n in files else b"") for n, each in records.items()
        }

    def _open(self, keys: Iterable[str]) -> None:
        def open_file(key: str) -> None:
            source = self._store, f"{self._group.path}/{key}", self._group.files[key]
            if key.endswith("zarr.json"):
                checked_file(*source)
            self._files[key] = None if key.endswith("zarr.json") else MappedFile(*source)

        with self._opening:
            missing = [key for key in keys if key not in self._files]
            list(map(open_file, missing)) if self._store.is_local else in_parallel(
                open_file, missing
            )


def check_key(key: str) -> str:
    if key.startswith("/") or ".." in key.split("/"):
        raise ValueError(f"{key!r} leads out of the index")
    return key


class GroupStager:
    """Writes a group's arrays as files under `staging`, some rows at a time, in any order."""

    def __init__(self, staging: Path, name: str) -> None:
        self._folder, self._name = staging / name, name
        self._folder.mkdir()
        self._arrays: dict[str, ArrayRecord] = {}
        self._hashers: dict[str, FileHasher] = defaultdict(FileHasher)

    def append(self, array: str, block: np.ndarray) -> None:
        shape = block.shape
        if record := self._arrays.get(array):
            assert (block.dtype.name, shape[1:]) == (record.dtype, record.shape[1:])
            shape = (record.shape[0] + shape[0], *shape[1:])
        self._arrays[array] = ArrayRecord(block.dtype.name, shape)
        values = np.ascontiguousarray(block, block.dtype.newbyteorder("<")).reshape(-1)
        self._hashers[array].update(raw := values.view(np.uint8).data)
        with (self._folder / array).open("ab") as file:
            file.write(raw)

    def __getitem__(self, array: str) -> np.ndarray:
        """What has been written so far, mapped."""
        record = self._arrays[array]
        return record.view(map_file(self._folder / array) if record.chunk_key(array) else b"")

    def drop(self, array: str) -> None:
        del self._arrays[array], self._hashers[array]
        (self._folder / array).unlink()

    def finish(self) -> ZarrGroup:
        group = ZarrGroup(self._name, self._arrays, {})
        for array, record in self._arrays.items():
            sync(self._folder / array)
            if key := record.chunk_key(array):
                group.files[key] = self._hashers[array].record()
        sync(self._folder)
        return group


def stage_group(staging: Path, name: str, arrays: Mapping[str, Iterable[np.ndarray]]) -> ZarrGroup:
    """Write a file under `staging` for each array, which comes as one or more blocks of rows."""
    stager = GroupStager(staging, name)
    for array, blocks in arrays.items():
        for block in blocks:
            stager.append(array, block)
    return stager.finish()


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
