"""Swaps an index's content in one commit, and replays the writes that arrived meanwhile.

The new content comes from a rebuild, a retraining, another index, or the last content replaced.
"""

import logging
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from latefleet.api.errors import DamagedIndex, InvalidArgument, Unavailable
from latefleet.codec.codebook import Compressed
from latefleet.encoder.cache import EncoderCache, LoadEncoder
from latefleet.index.history import child_of, commit, find_generation, read_header
from latefleet.index.leases import staging_folder
from latefleet.index.lookup import live_masks, locate, rows_holding
from latefleet.index.manifest import ChangesFile, Header, Manifest, read_manifest
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment import VECTOR_COLUMNS, stored_fields
from latefleet.index.segment_writer import new_name
from latefleet.index.updates import carry_over, ingest, journal
from latefleet.index.updates.commits import Superseded, commit_next
from latefleet.index.updates.compaction import flush
from latefleet.index.updates.ingest import PendingDocument
from latefleet.index.updates.planning import Change, with_metadata
from latefleet.index.updates.policy import has_all_raw
from latefleet.index.updates.writes import grown
from latefleet.index.wal import write_file, write_wal
from latefleet.storage.checksums import checked_file
from latefleet.storage.groups import ZarrGroup
from latefleet.storage.store import Store

_BATCH = 1024
_SAME_COSINE = 0.8  # two compressions of the same vectors agree this well on average, even at 1 bit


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
            for each in flush(other, live_masks(other), (), store, staging)
        )
        content = replace(content, codebook=own(content.codebook), segments=segments)
        with carry_over.keeping_defaults(store, content) as content:
            return swap_content(index, content, replay, keep_previous=True)


def swap_content(
    index: Index, content: Manifest, replay: Replay, keep_previous: bool, epoch: int | None = None
) -> Index:
    """`content`'s files are already stored. Raises Superseded if `epoch` is given and has ended."""
    start = replace(content, folded=replay.since, changes=(), unchanged=(), previous=None)
    draft, done = Index(index.store, replace(start, catalog=None, journal=())), replay.since
    journaled: Manifest | None = None  # the old index, with its writes up to `done` in its journal

    def change(head: Index) -> Manifest:
        nonlocal draft, done, journaled
        if epoch is not None and head.manifest.epoch != epoch:
            raise Superseded
        carry_over.check_journal(head.manifest, done, replay.discard)
        for written in journal.written_after(head, draft, done):
            remaining = iter(written.items())
            while batch := dict(islice(remaining, _BATCH)):
                draft = _replayed(head, draft, batch, replay)
        if journaled is None or journaled.base != head.manifest.base:
            journaled, done = head.manifest, 0
        journaled, done = journal.with_writes(journaled, head, done, staging), head.generation
        return replace(
            draft.manifest,
            epoch=head.generation + 1,
            base=head.generation + 1,
            journal=journaled.journal,
            forgotten=journaled.forgotten,
            previous=_copy_manifest(head) if keep_previous else head.manifest.previous,
            search_defaults=(content if keep_previous else head.manifest).search_defaults,
        )

    with staging_folder(index.store, index.generation) as staging:
        return commit_next(index, change, insist=True)


def _replayed(old: Index, new: Index, written: dict[str, int], replay: Replay) -> Index:
    """`new`, with these ids as `old` has them. `written` gives each one's last generation."""
    ids = list(written)
    sources, places = rows_holding(old, locate(old, ids)), locate(new, ids)
    held, batch, patched, unchanged = rows_holding(new, places), [], {}, []
    for id_, source in sources.items():
        stored = ingest.from_storage(*source)._replace(generation=written[id_])
        pending = _reusable(stored, old.manifest, new.manifest)
        is_exact = pending is not None and pending.given
        if not is_exact and id_ in held and _has_same_vectors(old, source, new, held[id_]):
            metadata = stored_fields(stored.document)[2]
            if metadata == stored_fields(held[id_][0].document(held[id_][1]))[2]:
                unchanged.append(id_)
            else:
                patched[id_] = metadata
        elif pending:
            batch.append(pending)
        elif replay.discard:
            logging.getLogger(__name__).warning("discarded the upsert of %r", id_)
            unchanged.append(id_)
        else:
            raise InvalidArgument(
                f"document {id_!r} was written in generation {written[id_]}, and cannot be "
                "carried over: it has neither text that the new index can encode, nor "
                "uncompressed vectors of its model. Nothing was replaced. Pass "
                "--discard-writes to go on without such upserts, and then send them again"
            )
    ready = ingest.with_vectors(batch, new.manifest, replay.load)
    deleted = {id_: written[id_] for id_ in places.keys() - sources.keys()}
    parts = [
        ingest.make_rows(ready, new.codebook, has_all_raw(new.manifest)),
        ingest.id_rows(deleted, new.codebook),
    ]
    runs = [*(each.run() for each in parts), *with_metadata(new, places, patched)]
    if not (rows := Rows.join(runs, new.codebook)).count:
        return new
    rows["generations"][:] = [written[id_] for id_ in rows.ids]
    log = (*new.manifest.changes, write_wal(new.store, rows, old.generation))
    change = Change(new, rows, places, ids, unchanged=unchanged)
    return Index(new.store, grown(new.manifest, change, log), new)


def _has_same_vectors(
    old: Index, source: tuple[Rows, int], new: Index, held: tuple[Rows, int]
) -> bool:
    """Whether the new content's vectors can stand for a document's, as after an `update`."""
    before, after = (rows.run(at, at + 1) for rows, at in (source, held))
    if not np.array_equal(before["text"], after["text"]):
        return False
    if not before["given"][0] and not after["given"][0]:
        return True
    if old.manifest.model != new.manifest.model or len(before["codes"]) != len(after["codes"]):
        return False
    one, other = (
        index.codebook.decompress(Compressed(*(run[name] for name in VECTOR_COLUMNS)))
        for index, run in ((old, before), (new, after))
    )
    return bool(np.sum(one * other) >= _SAME_COSINE * len(one))


def _reusable(pending: PendingDocument, old: Manifest, new: Manifest) -> PendingDocument | None:
    """Keeps raw vectors that suit `new`, or else the text to encode. None if neither will do."""

    def alike(setting: str, default: int | None) -> bool:
        return old.build.get(setting, default) == new.build.get(setting, default)

    same_model = old.model == new.model
    same_settings = pending.given or (alike("pool", 1) and alike("truncate", None))
    if pending.encoded is not None and same_model and same_settings:
        return pending
    has_text = not pending.given or (pending.document.text and not same_model)
    return pending._replace(encoded=None, given=False) if new.encoder and has_text else None


def _copy_manifest(index: Index) -> ChangesFile:
    """Clean-up keeps this copy and every file that it names, so the index can switch back."""
    content = replace(index.manifest, catalog=None, journal=(), unchanged=(), previous=None).content
    return write_file(index.store, content, index.generation, "json")
