"""Flushes the write-ahead log into segments, merges small ones, and drops deleted documents."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from latefleet.index.history import is_building
from latefleet.index.leases import staging_folder
from latefleet.index.lookup import locate_in_segments
from latefleet.index.manifest import Manifest, SegmentRecord
from latefleet.index.reader import Index
from latefleet.index.rows import Rows, latest, spans
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.index.updates import policy
from latefleet.index.updates.commits import Superseded, commit_next
from latefleet.index.updates.journal import journal_with_changes
from latefleet.storage.store import Store


def compact(index: Index, thorough: bool) -> Index:
    """Search results do not change, and writes can continue while it runs."""
    manifest = index.manifest
    with staging_folder(index.store, index.generation) as staging:
        segments = flush(index, index.store, staging, thorough)
        if segments == manifest.segments and not manifest.changes:
            return index
        journal = journal_with_changes(index)

        def change(head: Index) -> Manifest:
            if head.manifest.base != manifest.base:
                raise Superseded
            return replace(
                head.manifest,
                segments=segments,
                base=head.generation + 1,
                folded=index.generation,
                changes=tuple(c for c in head.manifest.changes if c.generation > index.generation),
                journal=journal,
            )

        return commit_next(index, change)


def live_documents(index: Index) -> tuple[list[np.ndarray], Rows]:
    """A mask of each segment's live documents, and the live rows of the write-ahead log."""
    written = latest(index.changes_after(index.manifest.folded), index.codebook)
    masks = {each.name: np.ones(each.documents, bool) for each in index.manifest.segments}
    for segment in index.manifest.segments:
        masks[segment.name][index.deleted(segment)] = False
    for record, position, _ in locate_in_segments(index, written.ids).values():
        assert isinstance(record, SegmentRecord)
        masks[record.name][position] = False
    return list(masks.values()), written.take(written["deleted"] == 0)


def flush(index: Index, store: Store, staging: Path, thorough: bool) -> tuple[SegmentRecord, ...]:
    """Returns segments that hold every live document. New ones are written to `store`."""
    masks, written = live_documents(index)
    live = dict(zip((each.name for each in index.manifest.segments), masks, strict=True))
    merged = _choose(index.manifest.segments, live, written, thorough)
    writer, kept = SegmentWriter(store, staging, index.codebook), []
    for segment in index.manifest.segments:
        if segment.name not in merged:
            deleted = np.flatnonzero(~live[segment.name])
            if len(deleted) > len(index.deleted(segment)):
                segment = replace(segment, deletions=writer.write_deletions(deleted))
            kept.append(segment)

    def batches() -> Iterator[DocumentBatch]:
        for segment in index.manifest.segments:
            if segment.name in merged:
                for start, stop in spans(live[segment.name]):
                    yield DocumentBatch.of(index.rows(segment), start, stop)
        yield DocumentBatch.of(written, 0, written.count)

    # A rebuild or a switch back can replay caller-supplied vectors only from their raw copies.
    raw = policy.has_all_raw(index.manifest) or bool(index.manifest.previous) or is_building(store)
    return (*kept, *writer.write_segments(batches(), raw, SegmentCutter()))


def _choose(
    segments: tuple[SegmentRecord, ...], live: dict[str, np.ndarray], written: Rows, thorough: bool
) -> set[str]:
    """The segments to rewrite. Merging only similar sizes copies each vector log n times."""
    chosen, size = set(), len(written["codes"]) + written.count
    for segment in segments:
        deleted = int(np.sum(~live[segment.name]))
        if deleted and (thorough or policy.has_many_deletions(segment, deleted)):
            chosen.add(segment.name)
    small = sorted(filter(policy.is_small, segments), key=lambda each: each.vectors)
    if thorough and len(chosen | {each.name for each in small}) + bool(written.count) > 1:
        return chosen | {each.name for each in small}
    for segment in small:
        if segment.vectors > 2 * size:
            break
        chosen.add(segment.name)
        size += segment.vectors
    return chosen
