"""Maps a stored file whole, but checks, and from a bucket downloads, only the blocks in use."""

import mmap
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from weakref import finalize

from latefleet.storage import checksums
from latefleet.storage.checksums import (
    DamagedFile,
    FileRecord,
    Memo,
    check_size,
    checked_file,
    downloading,
    reading,
)
from latefleet.storage.store import Store

_THREADS = 8
_PIECE_BYTES = 2**18

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(function: Callable[[Item], Result], items: Collection[Item]) -> list[Result]:
    if len(items) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS, "storage") as threads:
        return list(threads.map(function, items))


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class MappedFile:
    """Only the bytes of `content` that `check_blocks` has covered may be read.

    A node's copy of an object is a sparse file, which its processes fill in as they need.
    """

    def __init__(self, store: Store, key: str, record: FileRecord) -> None:
        self._store, self._key, self._record, self._path = store, key, record, store.folder / key
        self._unchecked: set[int] = set()
        if not record.blocks:
            self.content = map_file(checked_file(store, key, record))
            return
        self._descriptor = self._open_own() if store.is_local else self._open_copy()
        finalize(self, os.close, self._descriptor)
        self._memo = Memo(self._path, record, os.fstat(self._descriptor))
        self._unchecked = set(record.block_numbers) - self._memo.passed()
        self.content = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def _open_own(self) -> int:
        check_size(self._path, self._record)
        with reading(self._path):
            return os.open(self._path, os.O_RDONLY)

    def _open_copy(self) -> int:
        with downloading(self._store, self._key):
            self._store.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            if os.fstat(descriptor).st_size != self._record.size:
                os.ftruncate(descriptor, self._record.size)
            return descriptor

    def unchecked(self, spans: Iterable[tuple[int, int]]) -> set[int]:
        """The blocks of these ranges of bytes that have still to pass."""
        size, spans = checksums.BLOCK_BYTES, spans if self._unchecked else ()
        blocks = (range(start // size, -(-stop // size)) for start, stop in spans if start < stop)
        return self._unchecked & set().union(*blocks)

    def check(self, block: int) -> None:
        size = checksums.BLOCK_BYTES
        start, stop = block * size, (block + 1) * size
        pieces = (
            os.pread(self._descriptor, min(_PIECE_BYTES, stop - at), at)
            for at in range(start, stop, _PIECE_BYTES)
        )
        with reading(self._path):
            if self._record.matches(block, pieces):
                return
        fault = DamagedFile(self._path, "does not match its checksum")
        if self._store.is_local:
            raise fault
        with downloading(self._store, self._key):
            if not self._record.matches(
                block, [content := self._store.read(self._key, size, start)]
            ):
                raise fault
            while content:
                written = os.pwrite(self._descriptor, content, start)
                content, start = content[written:], start + written
            os.fsync(self._descriptor)

    def note_passed(self, blocks: set[int]) -> None:
        if blocks:
            self._memo.add(blocks)
            self._unchecked = self._unchecked - blocks


def check_blocks(spans: Mapping[MappedFile, Iterable[tuple[int, int]]]) -> None:
    """Makes these ranges of bytes of each file safe to read."""
    wanted = {file: file.unchecked(own) for file, own in spans.items()}
    tasks = [(file, block) for file, blocks in wanted.items() for block in sorted(blocks)]
    in_parallel(lambda task: task[0].check(task[1]), tasks)
    for file, blocks in wanted.items():
        file.note_passed(blocks)
