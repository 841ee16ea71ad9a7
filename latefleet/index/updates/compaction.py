"""Flushes the write-ahead log into segments, merges small ones, and drops deleted documents."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from latefleet.index.leases import staging_folder
from latefleet.index.lookup import Record, live_masks
from latefleet.index.manifest import Manifest, SegmentRecord
from latefleet.index.reader import Index
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.index.updates import journal, policy
from latefleet.index.updates.commits import Superseded, commit_next
from latefleet.storage.store import Store

Masks = list[tuple[Record, np.ndarray]]


def compact(index: Index, thorough: bool) -> Index:
    """Search results do not change, and writes can continue while it runs.

    It commits after about a segment's worth, so the log is flushed and space is freed as it goes.
    """
    masks = live_masks(index)
    due = policy.due_segments(*_census(masks), thorough)
    while True:
        merged = policy.next_merge(*_census(masks), due)
        index = _compact_once(index, masks, merged)
        if not (due := due.difference(merged)):
            return index
        masks = live_masks(index)


def _compact_once(index: Index, masks: Masks, merged: Sequence[str]) -> Index:
    manifest, folded = index.manifest, index.generation
    with staging_folder(index.store, folded) as staging:
        segments = flush(index, masks, merged, index.store, staging)
        journaled = journal.with_writes(manifest, index, 0, staging)
        if segments == manifest.segments and journaled is manifest:
            return index

        def change(head: Index) -> Manifest:
            if head.manifest.base != manifest.base:
                raise Superseded
            return replace(
                head.manifest,
                segments=segments,
                base=head.generation + 1,
                folded=folded,
                changes=tuple(c for c in head.manifest.changes if c.generation > folded),
                unchanged=tuple(c for c in head.manifest.unchanged if c.generation > folded),
                journal=journaled.journal,
                forgotten=journaled.forgotten,
            )

        return commit_next(index, change, insist=True)


def flush(
    index: Index, masks: Masks, merged: Sequence[str], store: Store, staging: Path
) -> tuple[SegmentRecord, ...]:
    """Returns segments that hold every live document. New ones are written to `store`.

    The log is joined with the `merged` segments, of which the last is the largest.
    """
    writer, kept = SegmentWriter(store, staging, index.codebook), list[SegmentRecord]()
    # The new segment takes the place of its largest part, so that shards keep most of theirs.
    place, sources = len(masks), []
    for record, live in masks:
        if not isinstance(record, SegmentRecord) or record.name in merged:
            sources.append((record, live))
            if isinstance(record, SegmentRecord) and record.name == merged[-1]:
                place = len(kept)
        elif len(deleted := np.flatnonzero(~live)) > len(index.deleted(record)):
            kept.append(replace(record, deletions=writer.write_deletions(deleted)))
        else:
            kept.append(record)

    def batches() -> Iterator[DocumentBatch]:
        for record, live in sources:
            yield from DocumentBatch.chosen(index.rows(record), live) if live.any() else ()

    raw = policy.has_all_raw(index.manifest) or policy.may_replay(store, index.manifest)
    return (*kept[:place], *writer.write_segments(batches(), raw, SegmentCutter()), *kept[place:])


def _census(masks: Masks) -> tuple[list[policy.Part], float]:
    """What is live in each segment, and the size of what is live in the log."""
    parts, pending = [], 0.0
    for record, live in masks:
        share = np.count_nonzero(live) / len(live)
        size = share * policy.size_of(len(live), record.vectors)
        if isinstance(record, SegmentRecord):
            parts.append(policy.Part(record, 1 - share, size))
        else:
            pending += size
    return parts, pending
