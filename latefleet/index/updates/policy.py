"""Decides when an index needs compaction or retraining, and which segments to rewrite."""

from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from latefleet.index.history import is_building
from latefleet.index.manifest import Manifest, SegmentRecord
from latefleet.index.segment import MAX_SEGMENT_DOCUMENTS, MAX_SEGMENT_VECTORS
from latefleet.index.segment_writer import FEW_DOCUMENTS
from latefleet.storage.checksums import BLOCK_BYTES
from latefleet.storage.store import Store

STABLE_CODEBOOK_VECTORS = 2**21  # an index whose codebook saw this many keeps no raw vectors
AUTO_REENCODE_LIMIT = 2**22  # a cluster re-encodes up to this many vectors without being asked
# Growth since training that calls for retraining: from raw vectors, from text, and at once.
_RAW_GROWTH, _TEXT_GROWTH, _URGENT_GROWTH = 1.5, 8, 4
_STRAY_SHARE, _MIN_STRAYS = 0.03, 2**14  # of the vectors; so many call for retraining too
_QUICK_VECTORS = 2**16  # an index of this size retrains in about a second
_FULL_LOG_VECTORS = 2**20
_PENDING_VECTORS = (2**16, _FULL_LOG_VECTORS)  # bounds on the log size that triggers a compaction
_PENDING_ROWS = 2**14
_UNCHANGED_ROWS = 2**18
_DELETED_SHARE = 0.25
_SMALL_SEGMENT = 2**22  # rewriting this many vectors takes about a second
# A write is slowed by its share of a full log, times these seconds, times the backlog's square.
_DELAY_SECONDS, _MAX_DELAY_SECONDS = 1.0, 10.0
_BACKLOG = (2, 10)  # in full logs: where the slowing starts, and where it stops growing


class Part(NamedTuple):
    """A segment, as a compaction finds it."""

    segment: SegmentRecord
    deleted: float  # the share of its documents
    size: float  # as `size_of` gives it, for the others


def has_all_raw(manifest: Manifest) -> bool:
    """Whether every document has its float16 vectors, and new ones are to keep theirs."""
    return manifest.trained_on < STABLE_CODEBOOK_VECTORS and all(map(_is_raw, manifest.segments))


def may_replay(store: Store, manifest: Manifest) -> bool:
    """Whether a rebuild or a switch back may need the raw copies of vectors that are given now."""
    return bool(manifest.previous) or is_building(store)


def is_outgrown(manifest: Manifest) -> bool:
    growth = _RAW_GROWTH if has_all_raw(manifest) else _TEXT_GROWTH
    return manifest.vectors > growth * manifest.trained_on


def has_drifted(manifest: Manifest) -> bool:
    return manifest.strays >= max(_STRAY_SHARE * manifest.vectors, _MIN_STRAYS)


def needs_retraining_now(manifest: Manifest, added: int) -> bool:
    """Whether a write of `added` vectors should retrain the codebook before it returns.

    It does if scores would be poor without one, and the work is in proportion to the write.
    """
    is_poor = has_all_raw(manifest) and manifest.vectors > _URGENT_GROWTH * manifest.trained_on
    return is_poor and manifest.vectors <= max(_QUICK_VECTORS, _URGENT_GROWTH * added)


def can_encode_again(manifest: Manifest) -> bool:
    def is_text(segment: SegmentRecord) -> bool:
        return "text" in segment.group.arrays and "given" not in segment.group.arrays

    return manifest.encoder is not None and all(is_text(s) or _is_raw(s) for s in manifest.segments)


def needs_retraining(manifest: Manifest, reencode_limit: float) -> bool:
    """Text is encoded again only for an index of up to `reencode_limit` vectors."""
    if not is_outgrown(manifest):
        if not has_drifted(manifest) or not manifest.vectors:
            return False
        # Drift is common, and a routine `compact` must not turn into days of encoding.
        reencode_limit = min(reencode_limit, AUTO_REENCODE_LIMIT)
    is_affordable = manifest.vectors <= reencode_limit
    return has_all_raw(manifest) or (is_affordable and can_encode_again(manifest))


def needs_compaction(manifest: Manifest) -> bool:
    """Shards reload after a compaction, so the write-ahead log is left to grow for a while."""
    least, most = _PENDING_VECTORS
    pending = sum(each.vectors for each in manifest.changes)
    stored = pending + sum(each.vectors for each in manifest.segments)
    if sum(each.rows for each in manifest.unchanged) >= _UNCHANGED_ROWS:
        return True
    return bool(manifest.changes) and (
        pending >= min(max(least, stored // 16), most)
        or sum(each.rows for each in manifest.changes) >= _PENDING_ROWS
        or stored - manifest.vectors >= max(least, _DELETED_SHARE * stored)
    )


def write_delay(manifest: Manifest, rows: int, vectors: int) -> float:
    """The seconds that a write should wait for compaction. A small write waits next to none."""

    def full_logs(rows: int, vectors: int) -> float:
        return max(rows / _PENDING_ROWS, vectors / _FULL_LOG_VECTORS)

    changes, (least, most) = manifest.changes, _BACKLOG
    backlog = full_logs(sum(each.rows for each in changes), sum(each.vectors for each in changes))
    excess = min(max(backlog, least), most) - least
    return min(full_logs(rows, vectors) * _DELAY_SECONDS * excess**2, _MAX_DELAY_SECONDS)


def size_of(documents: int, vectors: int) -> int:
    """A measure by which a segment is full at MAX_SEGMENT_VECTORS, whichever limit it meets."""
    return max(vectors, documents * MAX_SEGMENT_VECTORS // MAX_SEGMENT_DOCUMENTS)


def due_segments(parts: Sequence[Part], pending: float, thorough: bool) -> set[str]:
    """The segments that a compaction must rewrite, whatever their size. `pending` is the log's."""
    if not thorough:
        return {part.segment.name for part in parts if part.deleted >= 0.8 * _DELETED_SHARE}
    due = {part.segment.name for part in parts if part.deleted or _is_outdated(part.segment)}
    with_small = due | {part.segment.name for part in parts if _is_small(part)}
    return with_small if len(with_small) + bool(pending) > 1 else due


def next_merge(parts: Sequence[Part], pending: float, due: Collection[str]) -> list[str]:
    """The segments to merge with the log, smallest first. They make about one segment at most.

    A large segment waits until the smaller ones add up to twice its size, so a vector is copied
    once each time that its segment grows threefold. A small one waits only for half its size, so
    that they stay few, and so does one that would then be half full and never be merged again.
    """
    ascending, smaller, count = sorted(parts, key=lambda part: part.size), pending, 0
    for at, part in enumerate(ascending):
        if (total := smaller + part.size) > MAX_SEGMENT_VECTORS:
            break
        is_eager = _is_small(part) or total > MAX_SEGMENT_VECTORS / 2
        if smaller >= part.size * (0.5 if is_eager else 2):
            count = at + 1
        smaller = total
    merged = ascending[:count]
    size = pending + sum(part.size for part in merged)
    for part in ascending[count:]:
        if part.segment.name in due and (not merged or size + part.size <= MAX_SEGMENT_VECTORS):
            merged.append(part)
            size += part.size
    return [part.segment.name for part in merged]


def advice(manifest: Manifest) -> str:
    """A message for the user if the index needs retraining that may not happen automatically."""
    if not (is_outgrown(manifest) or has_drifted(manifest)) or has_all_raw(manifest):
        return ""
    cause = (
        "outgrown its codebook" if is_outgrown(manifest) else "new topics that its codebook lacks"
    )
    if needs_retraining(manifest, inf):
        return f"the index has {cause}; `latefleet compact` encodes its text again"
    if can_encode_again(manifest):
        return (
            f"the index has {cause}; `latefleet build INDEX --index INDEX` encodes its text again"
        )
    return f"the index has {cause}; build it again from a corpus that holds all of its documents"


def _is_small(part: Part) -> bool:
    """Whether it is quick to rewrite, or else a shard must make its cell lists at every load."""
    return part.size < _SMALL_SEGMENT or "cell_documents" not in part.segment.group.arrays


def _is_outdated(segment: SegmentRecord) -> bool:
    """Whether it lacks something that format 2 would store for it."""
    group = segment.group
    lacks_blocks = any(file.size > BLOCK_BYTES and not file.blocks for file in group.files.values())
    return lacks_blocks or (segment.documents > FEW_DOCUMENTS and "id_order" not in group.arrays)


def _is_raw(segment: SegmentRecord) -> bool:
    raw = segment.group.arrays.get("raw")
    return segment.vectors == (raw.shape[0] if raw else 0)
