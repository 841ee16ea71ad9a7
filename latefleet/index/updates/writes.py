"""Commits a write. It adds a file to the write-ahead log, whose rows replace older ones by id."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from latefleet.index.derived.id_order import IdOrder
from latefleet.index.manifest import ChangesFile, Manifest, manifest_key
from latefleet.index.reader import Index
from latefleet.index.rows import Rows, latest
from latefleet.index.updates import drift, ingest
from latefleet.index.updates.commits import Caller, commit_next
from latefleet.index.updates.planning import Change
from latefleet.index.wal import write_wal

_MAX_JOINED_BYTES = 2**21

Plan = Callable[[Index], Change]


def warm(index: Index) -> None:
    """Compiles a write's kernels, or loads them, on a codebook of one centroid."""
    tiny = replace(
        index.codebook,
        centroids=index.codebook.centroids[:1],
        group_centres=index.codebook.group_centres[:1],
        group_offsets=np.arange(2),
    )
    tiny.compress(np.eye(1, index.dim, dtype=np.float16))
    IdOrder(ingest.id_rows({"a": 0}, tiny).arrays).find(["a"])


def write(index: Index, change: Change, plan: Plan, caller: Caller) -> tuple[Index, Change]:
    """Commits `change`, or what `plan` makes in its place if other writes have outdated it.

    The caller holds a lease, which keeps clean-up from the new files.
    """
    log = _Log()

    def attempt(head: Index) -> Manifest:
        nonlocal change
        if not change.holds_for(head):
            change = plan(head)
        manifest = grown(
            head.manifest, change, log.extended(head, head.manifest.changes, change.rows)
        )
        if change.compressed:
            manifest = drift.measured(manifest, head, change.compressed)
        if not change.unchanged:
            return manifest
        # A rebuild's corpus may differ from the index, so it must learn of these writes too.
        ids = ingest.id_rows(dict.fromkeys(change.unchanged, 0), head.codebook)
        return replace(manifest, unchanged=log.extended(head, manifest.unchanged, ids))

    try:
        # Every write that passes a filter makes its delete start again, which can be slow.
        return commit_next(index, attempt, caller, insist=change.filter is not None), change
    except Exception:
        _roll_back(index, log.written)
        raise


def grown(manifest: Manifest, change: Change, log: tuple[ChangesFile, ...]) -> Manifest:
    """The manifest after a change, whose rows end `log`."""
    documents, vectors = change.growth
    documents, vectors = manifest.documents + documents, manifest.vectors + vectors
    return replace(manifest, changes=log, documents=documents, vectors=vectors)


class _Log:
    """Stores the files of one write's attempts."""

    def __init__(self) -> None:
        self.written: list[ChangesFile] = []
        self._alone: dict[Rows, ChangesFile] = {}

    def extended(
        self, head: Index, files: tuple[ChangesFile, ...], rows: Rows
    ) -> tuple[ChangesFile, ...]:
        """Files of similar size are merged, so that n writes leave about log n files."""
        if not rows.count:
            return files
        kept, joined, generation = list(files), [rows], head.generation + 1
        size = sum(array.nbytes for array in rows.arrays.values()) + 1024
        while kept and kept[-1].file.size <= min(2 * size, _MAX_JOINED_BYTES - size):
            size += kept[-1].file.size
            earlier = head.rows(kept.pop())
            joined.insert(0, earlier.take(earlier["generations"] > head.manifest.folded))
        if len(joined) > 1:
            record = write_wal(head.store, latest(joined, head.codebook), generation)
        else:  # If a retry wrote a large file again, faster writers would always win.
            record = self._alone.get(rows) or write_wal(head.store, rows, generation)
            record = self._alone[rows] = replace(record, generation=generation)
        self.written.append(record)
        return (*kept, record)


def _roll_back(index: Index, records: Iterable[ChangesFile]) -> None:
    """Removes a failed write's files, which may be what filled the disk.

    In a bucket, a commit that seemed to fail can still arrive, so they are left to clean-up.
    """
    store, last_tried = index.store, {record.path: record.generation for record in records}
    with suppress(OSError):
        if store.is_local and store.exists(manifest_key(index.generation)):
            store.delete(
                p for p, tried in last_tried.items() if not store.exists(manifest_key(tried))
            )
