"""Swaps an index's content in one commit, and replays the writes that arrived meanwhile.

The new content comes from a rebuild, a retraining, another index, or the last content replaced.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from latefleet.api.errors import DamagedIndex, InvalidArgument, Unavailable
from latefleet.encoder.cache import EncoderCache, LoadEncoder
from latefleet.index.history import child_of, commit, find_generation, read_header
from latefleet.index.leases import Lease, staging_folder
from latefleet.index.lookup import locate
from latefleet.index.manifest import ChangesFile, Header, Manifest, read_manifest
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment_writer import new_name
from latefleet.index.updates import carry_over, ingest
from latefleet.index.updates.commits import Superseded, commit_next
from latefleet.index.updates.compaction import flush
from latefleet.index.updates.ingest import PendingDocument
from latefleet.index.updates.journal import journal_with_changes, written_after
from latefleet.index.updates.policy import has_all_raw
from latefleet.index.updates.writes import apply_rows
from latefleet.index.wal import new_wal_key, write_wal
from latefleet.storage.checksums import FileRecord, checked_file
from latefleet.storage.groups import ZarrGroup
from latefleet.storage.store import Store

_BATCH = 1024


@dataclass(frozen=True)
class Replay:
    since: int  # the new content has the writes up to this generation
    discard: bool = False  # drop the later writes that cannot be replayed, instead of failing
    load: LoadEncoder = field(default_factory=EncoderCache)


def commit_rebuild(store: Store, content: Manifest, replay: Replay) -> Manifest:
    """Swaps in a rebuild. An unreadable index is replaced too, if that loses no write."""
    Index(store, content)  # checks the new files, so any damage found below is the old index's
    try:
        return swap_content(Index.open(store), content, replay, keep_previous=True).manifest
    except DamagedIndex as error:
        newest = find_generation(store)
        if newest != replay.since and not replay.discard:
            raise InvalidArgument(
                f"the writes since generation {replay.since} cannot be carried over, and nothing "
                f"was replaced; pass --discard-writes to go on without them. The cause: {error}"
            ) from None
        parent = read_header(store, newest) or Header(newest)
        manifest = replace(content, epoch=newest + 1, base=newest + 1, folded=newest)
        if not commit(store, manifest := child_of(store, parent, manifest)):
            raise Unavailable(f"{store.location} was written to just then; try again") from None
        return manifest


def switch_back(index: Index, discard: bool, model: str | None = None) -> Index:
    if (previous := index.manifest.previous) is None:
        raise InvalidArgument(
            f"{index.store.location} has nothing to switch back to: it was never rebuilt or "
            "switched, or `compact --drop-previous` has run since"
        )
    earlier = Index(index.store, read_manifest(index.store, previous.generation, previous.path))
    replay = Replay(previous.generation, discard, EncoderCache(model))
    return _switch(index, earlier, earlier.manifest, replay)


def switch_to(
    index: Index, other: Index, since: int | None, discard: bool, model: str | None = None
) -> Index:
    since = carry_over.check_writes(index.store, index.generation, since, discard)
    has_writes = carry_over.has_writes(other.store, other.manifest, other.generation)
    content = carry_over.with_since(other.manifest, since, has_writes)
    return _switch(index, other, content, Replay(since, discard, EncoderCache(model)))


def _switch(index: Index, other: Index, content: Manifest, replay: Replay) -> Index:
    store = index.store
    foreign = {group.path for group in other.manifest.groups if other.store != store}

    def own(group: ZarrGroup) -> ZarrGroup:
        if group.path not in foreign:
            return group
        copy = replace(group, path=f"{group.path.partition('/')[0]}/{new_name()}")
        for key, record in group.files.items():
            source = checked_file(other.store, f"{group.path}/{key}", record)
            store.put(f"{copy.path}/{key}", source)
        return copy

    with staging_folder(store, index.generation) as staging:
        segments = tuple(
            replace(each, group=own(each.group), deletions=each.deletions and own(each.deletions))
            for each in flush(other, store, staging, thorough=False)
        )
        content = replace(content, codebook=own(content.codebook), segments=segments)
        with carry_over.keeping_defaults(store, content) as content:
            return swap_content(index, content, replay, keep_previous=True)


def swap_content(
    index: Index, content: Manifest, replay: Replay, keep_previous: bool, epoch: int | None = None
) -> Index:
    """`content`'s files are already stored. Raises Superseded if `epoch` is given and has ended."""
    start = replace(content, folded=replay.since, changes=(), journal=(), previous=None)
    draft, done = Index(index.store, start), replay.since
    journals: dict[int, tuple[ChangesFile, ...]] = {}  # by base

    def change(head: Index) -> Manifest:
        nonlocal draft, done
        if epoch is not None and head.manifest.epoch != epoch:
            raise Superseded
        for rows in _replayed(head, draft, done, replay):
            record = write_wal(head.store, rows, head.generation)
            manifest, _ = apply_rows(draft, rows, (*draft.manifest.changes, record))
            draft = Index(head.store, manifest, draft)
        # Later writes are replayed into the new log, so a journal is valid until the base changes.
        base, done = head.manifest.base, head.generation
        journals[base] = journals.get(base) or journal_with_changes(head)
        return replace(
            draft.manifest,
            epoch=head.generation + 1,
            base=head.generation + 1,
            journal=journals[base],
            previous=_copy_manifest(head) if keep_previous else head.manifest.previous,
            search_defaults=(content if keep_previous else head.manifest).search_defaults,
        )

    with Lease(index.store, index.generation):
        return commit_next(index, change)


def _replayed(old: Index, new: Index, since: int, replay: Replay) -> Iterator[Rows]:
    written = written_after(old, since)
    places = locate(old, list(written))
    if deleted := {id_: written[id_] for id_ in written.keys() - places.keys()}:
        yield ingest.deleted_rows(deleted, new.codebook)
    ids = list(places)
    for start in range(0, len(ids), _BATCH):
        batch = []
        for id_ in ids[start : start + _BATCH]:
            stored = ingest.from_storage(old.rows(places[id_].record), places[id_].position)
            if pending := _reusable(stored, old.manifest, new.manifest):
                batch.append(pending._replace(generation=written[id_]))
            elif replay.discard:
                logging.getLogger(__name__).warning("discarded the upsert of %r", id_)
            else:
                raise InvalidArgument(
                    f"document {id_!r} was written in generation {written[id_]}, and cannot be "
                    "carried over: it has neither text that the new index can encode, nor "
                    "uncompressed vectors of its model. Nothing was replaced. Pass "
                    "--discard-writes to go on without such upserts, and then send them again"
                )
        if batch:
            ready = ingest.with_vectors(batch, new.manifest, replay.load)
            yield ingest.make_rows(ready, new.codebook, has_all_raw(new.manifest))


def _reusable(pending: PendingDocument, old: Manifest, new: Manifest) -> PendingDocument | None:
    """Keeps raw vectors that suit `new`, or else the text to encode. None if neither will do."""

    def alike(setting: str, default: int | None) -> bool:
        return old.build.get(setting, default) == new.build.get(setting, default)

    same_model = old.model == new.model
    same_settings = pending.given or (alike("pool", 1) and alike("truncate", None))
    if pending.vectors is not None and same_model and same_settings:
        return pending
    has_text = not pending.given or (pending.document.text and not same_model)
    return pending._replace(vectors=None, given=False) if new.encoder and has_text else None


def _copy_manifest(index: Index) -> ChangesFile:
    """Clean-up keeps this copy and every file that it names, so the index can switch back."""
    content = replace(index.manifest, journal=(), previous=None).content
    index.store.write(key := new_wal_key(index.generation, "json"), content)
    return ChangesFile(key, FileRecord.of(content), index.generation)
