"""Upserts and deletes. Each adds a write-ahead log file, whose rows replace older ones by id."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.api.results import Document
from latefleet.encoder.cache import LoadEncoder
from latefleet.index.leases import Lease
from latefleet.index.lookup import hashes_of, locate
from latefleet.index.manifest import ChangesFile, Manifest, manifest_key
from latefleet.index.reader import Index
from latefleet.index.rows import Rows, latest
from latefleet.index.updates import ingest
from latefleet.index.updates.commits import Caller, commit_next
from latefleet.index.updates.policy import has_all_raw
from latefleet.index.wal import write_wal

_MAX_JOINED_BYTES = 2**21

MakeRows = Callable[[Index], Rows]  # takes the newest generation, whose codebook may have changed


def prepare_upsert(
    index: Index, documents: Sequence[Document], load: LoadEncoder
) -> tuple[MakeRows, list[str]]:
    """Encodes checked documents that have distinct ids. Also returns warnings for the caller."""
    first = index.manifest
    _check_keeps_given(index, [each for each in documents if each.vectors is None])

    def encode_for(manifest: Manifest) -> list[ingest.PendingDocument]:
        batch = [ingest.from_request(each, manifest) for each in documents]
        return ingest.with_vectors(batch, manifest, load)

    def rows_for(head: Index) -> Rows:
        manifest = head.manifest
        if manifest.model == first.model and manifest.build == first.build:
            return ingest.make_rows(batch, head.codebook, has_all_raw(manifest))
        if manifest.model != first.model and any(pending.given for pending in batch):
            raise Unavailable("the index changed its model during the write, which was not made")
        return ingest.make_rows(encode_for(manifest), head.codebook, has_all_raw(manifest))

    batch = encode_for(first)
    empty = [
        e.document.id for e in batch if not e.given and e.vectors is not None and not len(e.vectors)
    ]
    if not empty:
        return rows_for, []
    return rows_for, [
        f"{len(empty):,} of {len(batch):,} documents, such as {empty[0]!r}, got no vectors and "
        "will match no query: their text is empty, or the index's model cannot read it"
    ]


def _check_keeps_given(index: Index, texts: Sequence[Document]) -> None:
    """A document that was fetched, edited and sent back must not lose vectors that were given."""
    places = locate(index, [each.id for each in texts]) if texts else {}
    for document in texts:
        if (place := places.get(document.id)) and place.vectors:
            rows, at = index.rows(place.record), place.position
            if rows["given"][at] and rows.document(at).text == document.text:
                raise InvalidArgument(
                    f"document {document.id!r} was stored with vectors of its own, which this "
                    "upsert would lose. Send them too, from `get` with vectors; or, to have its "
                    "text encoded, delete it first"
                )


def prepare_delete(ids: Sequence[str]) -> MakeRows:
    """An unknown id is recorded too, since a rebuild that is under way may hold it."""
    return lambda head: ingest.deleted_rows(dict.fromkeys(ids, 0), head.codebook)


def warm(index: Index) -> None:
    """Compiles a write's kernels, or loads them, on a codebook of one centroid."""
    tiny = replace(
        index.codebook,
        centroids=index.codebook.centroids[:1],
        group_centres=index.codebook.group_centres[:1],
        group_offsets=np.arange(2),
    )
    tiny.compress(np.eye(1, index.dim, dtype=np.float16))
    hashes_of([""])


def apply_rows(index: Index, rows: Rows, changes: tuple[ChangesFile, ...]) -> tuple[Manifest, int]:
    """The manifest whose log is `changes`, ending in `rows`, and how many of their ids existed."""
    before, manifest = locate(index, rows.ids), index.manifest
    documents = manifest.documents - len(before) + int(np.sum(rows["deleted"] == 0))
    replaced = sum(place.vectors for place in before.values())
    vectors = manifest.vectors + len(rows["codes"]) - replaced
    return replace(manifest, changes=changes, documents=documents, vectors=vectors), len(before)


def write(index: Index, rows_for: MakeRows, caller: Caller) -> tuple[Index, int]:
    """Commits the rows. Returns the new generation, and how many of their ids already existed."""
    store, found = index.store, 0
    made: dict[int, Rows] = {}  # by epoch
    stored: dict[int, ChangesFile] = {}  # by epoch, the file of the last attempt

    def change(head: Index) -> Manifest:
        nonlocal found
        epoch, generation = head.manifest.epoch, head.generation + 1
        rows = made[epoch] = made.get(epoch) or rows_for(head)
        # Files of similar size are merged, so that n writes leave about log n files.
        kept, joined = list(head.manifest.changes), [rows]
        size = sum(array.nbytes for array in rows.arrays.values()) + 1024
        while kept and kept[-1].file.size <= min(2 * size, _MAX_JOINED_BYTES - size):
            size += kept[-1].file.size
            joined.insert(0, head.rows(kept.pop()))
        # A retry reuses a large file. If it wrote it again, faster writers would always win.
        if epoch not in stored or stored[epoch].file.size <= 2 * _MAX_JOINED_BYTES:
            content = latest(joined, head.codebook) if len(joined) > 1 else rows
            stored[epoch] = write_wal(store, content, generation)
        stored[epoch] = replace(stored[epoch], generation=generation)
        manifest, found = apply_rows(head, rows, (*kept, stored[epoch]))
        return manifest

    with Lease(store, index.generation):
        try:
            written = commit_next(index, change, caller)
        except Exception:
            _roll_back(index, stored.values())
            raise
    return written, found


def _roll_back(index: Index, records: Iterable[ChangesFile]) -> None:
    """Removes a failed write's files, which may be what filled the disk.

    In a bucket, a commit that seemed to fail can still arrive, so they are left to clean-up.
    """
    store = index.store
    with suppress(OSError):
        if store.is_local and store.exists(manifest_key(index.generation)):
            store.delete(r.path for r in records if not store.exists(manifest_key(r.generation)))
