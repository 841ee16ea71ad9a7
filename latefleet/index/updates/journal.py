"""The journal records when each id was last written, so a swap can find the writes to replay.

An entry is a hash of the id, and a generation. The ids themselves are found again among the
documents, so that of a deleted document is kept nowhere.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np

from latefleet.index.history import is_building
from latefleet.index.lookup import Record, locate
from latefleet.index.manifest import ChangesFile, Manifest
from latefleet.index.reader import Index
from latefleet.index.segment import Strings
from latefleet.index.wal import new_wal_key, read_wal
from latefleet.simd.target import kernel
from latefleet.storage.checksums import FileHasher, checked_file
from latefleet.storage.durable import sync
from latefleet.storage.mapping import map_file
from latefleet.storage.store import Store

SPARE_ENTRIES = 2**22  # a file holds at most this many more than the index has documents
_AT_ONCE = 2**19
_NOTHING = np.zeros((0, 2), "<u8")


def has_readable_ids(manifest: Manifest) -> bool:
    """Whether some of the journal is in format 1, whose files are like those of the log."""
    return any(map(_holds_ids, manifest.journal))


def with_writes(manifest: Manifest, index: Index, since: int, staging: Path) -> Manifest:
    """`manifest`, with the writes after `since` in the logs of `index` added to its journal."""
    kept = list(manifest.journal)
    joined = [each for each in index.manifest.logs if each.generation > since]
    while kept and (kept[-1].rows <= 2 * sum(f.rows for f in joined) or has_readable_ids(manifest)):
        joined.append(kept.pop())
    if not joined:
        return manifest
    store, forgotten = index.store, manifest.forgotten
    files = [entries(store, each) for each in joined]
    record = _write(index, _merged(files, forgotten), staging)
    if record.rows > index.documents + SPARE_ENTRIES and not is_building(store):
        files, share = [entries(store, record)], (index.documents + SPARE_ENTRIES / 2) / record.rows
        # The entries are in the order of their hashes, so the first ones are a fair sample.
        forgotten = int(np.quantile(files[0][:_AT_ONCE, 1], 1 - share, method="higher"))
        record = _write(index, _merged(files, forgotten), staging)
    return replace(
        manifest, journal=(*kept, record)[: len(kept) + bool(record.rows)], forgotten=forgotten
    )


def written_after(old: Index, new: Index, since: int) -> Iterator[dict[str, int]]:
    """Batches of the ids that `old` had written after `since`, with the last generation of each.

    An id that neither index holds may be left out.
    """
    logged: dict[str, int] = {}
    for file in old.manifest.logs:
        rows = old.rows(file)
        for id_, generation in zip(rows.ids, rows["generations"].tolist(), strict=True):
            if generation > logged.get(id_, since):
                logged[id_] = generation
    yield logged
    files = [entries(old.store, each) for each in old.manifest.journal if each.generation > since]
    hashes, generations = np.concatenate([_NOTHING, *_merged(files, since)]).T.copy()
    for index in (old, new) if len(hashes) else ():
        for record in index.manifest.records:
            for found in _listed(index, record, hashes, generations):
                places = locate(old, list(found))
                yield {
                    id_: found[id_]
                    for id_ in found.keys() - logged.keys()
                    if (places[id_].record is record if id_ in places else index is new)
                }


def entries(store: Store, record: ChangesFile) -> np.ndarray:
    """uint64 [n, 2]: hashes in ascending order, and their generations. It reads log files too."""
    if not _holds_ids(record):
        content = map_file(checked_file(store, record.path, record.file))
        return np.frombuffer(content, "<u8").reshape(-1, 2)
    arrays = read_wal(store, record)
    hashes = _hash(arrays["ids"], arrays["id_offsets"])
    return np.column_stack([hashes, arrays["generations"].astype(np.uint64)])[hashes.argsort()]


def _holds_ids(record: ChangesFile) -> bool:
    return record.path.endswith(".safetensors")


def _listed(
    index: Index, record: Record, hashes: np.ndarray, generations: np.ndarray
) -> Iterator[dict[str, int]]:
    """Batches of those of a file's ids that have one of the hashes, with their generations."""
    arrays = index.arrays(record)
    ids, content, offsets = Strings(arrays, "ids"), arrays["ids"], arrays["id_offsets"]
    for start in range(0, len(offsets) - 1, _AT_ONCE):
        own = _hash(content, offsets[start : start + _AT_ONCE + 1])
        nearest = np.searchsorted(hashes, own).clip(max=len(hashes) - 1)
        found = np.flatnonzero(hashes[nearest] == own)
        listed = zip((start + found).tolist(), generations[nearest[found]].tolist(), strict=True)
        yield {ids[position]: generation for position, generation in listed}


def _merged(files: Sequence[np.ndarray], since: int) -> Iterator[np.ndarray]:
    """The last entry for each hash, if it is after `since`, a range of hashes at a time."""
    ranges = sum(map(len, files)) // _AT_ONCE + 1
    cuts = [
        [bisect_left(file[:, 0], 2**64 * at // ranges, key=int) for at in range(ranges + 1)]
        for file in files
    ]
    for at in range(ranges) if files else ():
        part = np.concatenate(
            [f[own[at] : own[at + 1]] for f, own in zip(files, cuts, strict=True)]
        )
        part = part[part[:, 1] > since]
        part = part[np.argsort(part[:, 0], kind="stable")]
        if len(part):
            firsts = np.flatnonzero(np.append(True, part[1:, 0] != part[:-1, 0]))
            yield np.maximum.reduceat(part, firsts)


def _write(index: Index, parts: Iterable[np.ndarray], staging: Path) -> ChangesFile:
    hasher, path, key = (
        FileHasher(),
        staging / uuid4().hex,
        new_wal_key(index.generation, "journal"),
    )
    with path.open("xb") as file:
        for part in parts:
            hasher.update(content := part.astype("<u8").reshape(-1).view(np.uint8).data)
            file.write(content)
    sync(path)
    index.store.put(key, path)
    record = hasher.record()
    return ChangesFile(key, record, index.generation, record.size // 16)


@kernel
def _hash(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """64-bit FNV-1a of each string, mixed once more so that its high bits are spread evenly."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for at in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for byte in content[offsets[at] : offsets[at + 1]]:
            value = (value ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        hashes[at] = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return hashes
