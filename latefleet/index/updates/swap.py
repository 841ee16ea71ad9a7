"""Replaces all of an index's content at once, and carries over the writes that came meanwhile."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from latefleet.api.errors import DamagedIndex, InvalidArgument, Unavailable
from latefleet.index.history import commit, find_generation, following, read_header
from latefleet.index.leases import Lease
from latefleet.index.lookup import locate
from latefleet.index.manifest import Header, LogRecord, Manifest
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.updates.commits import Superseded, commit_next
from latefleet.index.updates.entries import (
    Entry,
    LoadEncoder,
    deleted_rows,
    encoded,
    encoder_loader,
    make_rows,
    model_of,
    stored_entry,
)
from latefleet.index.updates.journal import journal_with_changes, written_after
from latefleet.index.updates.policy import has_all_raw
from latefleet.index.updates.writes import applied
from latefleet.index.wal import new_log_key, write_log
from latefleet.storage.checksums import FileRecord
from latefleet.storage.store import Store

_BATCH = 1024


@dataclass(frozen=True)
class Replay:
    since: int  # the new content has the writes up to this generation
    discard: bool = False  # those after it that cannot be carried over, rather than refuse
    load: LoadEncoder = field(default_factory=encoder_loader)


def commit_rebuild(store: Store, content: Manifest, carry: Replay) -> Manifest:
    """An index that is too damaged to read is replaced too, if that loses no write."""
    Index(store, content)  # so that damage below is the old index's
    try:
        return replace_content(Index.open(store), content, carry, keep_previous=True).manifest
    except DamagedIndex as error:
        newest = find_generation(store)
        if newest != carry.since and not carry.discard:
            raise InvalidArgument(
                f"the writes since generation {carry.since} cannot be carried over, and nothing "
                f"was replaced; pass --discard-writes to go on without them. The cause: {error}"
            ) from None
        parent = read_header(store, newest) or Header(newest)
        manifest = replace(content, epoch=newest + 1, base=newest + 1, folded=newest)
        if not commit(store, manifest := following(store, parent, manifest)):
            raise Unavailable(f"{store.location} was written to just then; try again") from None
        return manifest


def replace_content(
    index: Index, content: Manifest, carry: Replay, keep_previous: bool, epoch: int | None = None
) -> Index:
    """`content` is a codebook and segments in the index's store. With `epoch`, only over that."""
    start = replace(content, folded=carry.since, changes=(), journal=(), previous=None)
    draft, done = Index(index.store, start), carry.since
    journals: dict[int, tuple[LogRecord, ...]] = {}  # by base

    def change(head: Index) -> Manifest:
        nonlocal draft, done
        if epoch is not None and head.manifest.epoch != epoch:
            raise Superseded
        for rows in _carried(head, draft, done, carry):
            record = write_log(head.store, rows, head.generation)
            manifest, _ = applied(draft, rows, [*draft.manifest.changes, record])
            draft = Index(head.store, manifest, draft)
        # Later writes are among the new changes, so one journal lasts until a compaction.
        base, done = head.manifest.base, head.generation
        journals[base] = journals.get(base) or journal_with_changes(head)
        return replace(
            draft.manifest,
            epoch=head.generation + 1,
            base=head.generation + 1,
            journal=journals[base],
            previous=_copy(head) if keep_previous else head.manifest.previous,
            search_defaults=(content if keep_previous else head.manifest).search_defaults,
        )

    with Lease(index.store, index.generation):
        return commit_next(index, change)


def _carried(old: Index, new: Index, since: int, carry: Replay) -> Iterator[Rows]:
    written = written_after(old, since)
    places = locate(old, list(written))
    if deleted := {id_: written[id_] for id_ in written.keys() - places.keys()}:
        yield deleted_rows(deleted, new.codebook)
    ids = list(places)
    for start in range(0, len(ids), _BATCH):
        entries = []
        for id_ in ids[start : start + _BATCH]:
            stored = stored_entry(old.rows(places[id_].record), places[id_].position)
            if entry := _adapted(stored, old.manifest, new.manifest):
                entries.append(entry._replace(generation=written[id_]))
            elif carry.discard:
                logging.getLogger(__name__).warning("discarded the upsert of %r", id_)
            else:
                raise InvalidArgument(
                    f"document {id_!r} was written in generation {written[id_]}, and cannot be "
                    "carried over: it has neither text that the new index can encode, nor "
                    "uncompressed vectors of its model. Nothing was replaced. Pass "
                    "--discard-writes to go on without such upserts, and then send them again"
                )
        if entries:
            ready = encoded(entries, new.manifest, carry.load)
            yield make_rows(ready, new.codebook, has_all_raw(new.manifest))


def _adapted(entry: Entry, old: Manifest, new: Manifest) -> Entry | None:
    """Vectors that were compressed once are never compressed again."""

    def alike(setting: str, default: int | None) -> bool:
        return old.build.get(setting, default) == new.build.get(setting, default)

    same_model = model_of(old) == model_of(new)
    same_cut = entry.given or (alike("pool", 1) and alike("truncate", None))
    if entry.vectors is not None and same_model and same_cut:
        return entry
    has_text = not entry.given or (entry.document.text and not same_model)
    return entry._replace(vectors=None, given=False) if new.encoder and has_text else None


def _copy(index: Index) -> LogRecord:
    """Of a manifest, which then outlasts clean-up with all of its files."""
    content = replace(index.manifest, journal=(), previous=None).content
    index.store.write(key := new_log_key(index.generation, "json"), content)
    return LogRecord(key, FileRecord.of(content), index.generation)
