"""Decides from the manifest alone when an index needs compaction or retraining."""

from latefleet.index.manifest import Manifest, SegmentRecord
from latefleet.index.segment import MAX_SEGMENT_VECTORS

STABLE_CODEBOOK_VECTORS = 2**21  # an index whose codebook saw this many keeps no raw vectors
AUTO_REENCODE_LIMIT = 2**22  # a cluster re-encodes up to this many vectors without being asked
# Growth since training that calls for retraining: from raw vectors, from text, and at once.
_RAW_GROWTH, _TEXT_GROWTH, _URGENT_GROWTH = 1.5, 8, 4
_QUICK_VECTORS = 2**16  # an index of this size retrains in about a second
_PENDING_VECTORS = (2**16, 2**20)  # bounds on the log size that triggers a compaction
_PENDING_ROWS = 2**14
_DELETED_SHARE = 0.25


def has_all_raw(manifest: Manifest) -> bool:
    """Whether every document has its float16 vectors, and new ones are to keep theirs."""
    return manifest.trained_on < STABLE_CODEBOOK_VECTORS and all(map(_is_raw, manifest.segments))


def is_outgrown(manifest: Manifest) -> bool:
    growth = _RAW_GROWTH if has_all_raw(manifest) else _TEXT_GROWTH
    return manifest.vectors > growth * manifest.trained_on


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
        return False
    is_affordable = manifest.vectors <= reencode_limit
    return has_all_raw(manifest) or (is_affordable and can_encode_again(manifest))


def needs_compaction(manifest: Manifest) -> bool:
    """Shards reload after a compaction, so the write-ahead log is left to grow for a while."""
    least, most = _PENDING_VECTORS
    pending = sum(each.vectors for each in manifest.changes)
    stored = pending + sum(each.vectors for each in manifest.segments)
    return bool(manifest.changes) and (
        pending >= min(max(least, stored // 16), most)
        or sum(each.rows for each in manifest.changes) >= _PENDING_ROWS
        or stored - manifest.vectors >= max(least, _DELETED_SHARE * stored)
    )


def has_many_deletions(segment: SegmentRecord, deleted: int) -> bool:
    return deleted >= 0.8 * _DELETED_SHARE * segment.documents


def is_small(segment: SegmentRecord) -> bool:
    return segment.documents < 2**15 and segment.vectors < MAX_SEGMENT_VECTORS // 2


def advice(manifest: Manifest) -> str:
    """A message for the user if the index needs retraining that may not happen automatically."""
    if not is_outgrown(manifest) or has_all_raw(manifest):
        return ""
    if can_encode_again(manifest):
        return "the index has outgrown its codebook; `latefleet compact` encodes its text again"
    return (
        "the index has outgrown its codebook; build it again from a corpus that holds all of its "
        "documents"
    )


def _is_raw(segment: SegmentRecord) -> bool:
    raw = segment.group.arrays.get("raw")
    return segment.vectors == (raw.shape[0] if raw else 0)
