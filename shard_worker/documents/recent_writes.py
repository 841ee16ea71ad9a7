"""Holds the documents written since the last compaction, as a few segments in memory."""

from zlib import crc32

import numpy as np

from latefleet.index.derived import bitsets
from latefleet.index.derived.postings import RowRange, invert
from latefleet.index.rows import Rows
from latefleet.index.segment import Segment
from shard_worker.documents.document_map import DocumentMap, SegmentSlice

_MERGE_RATIO = 4


def owned(rows: Rows, shard_number: int, shards: int) -> Rows:
    """The upserts that belong to one shard. A hash of the id decides, however they are batched."""
    owners = np.array([crc32(id_.encode()) % shards for id_ in rows.ids], np.int64)
    return rows.without_raw().take((owners == shard_number) & (rows["deleted"] == 0))


def extend(whole: DocumentMap, loaded: int, rows: Rows) -> DocumentMap:
    """The slices after the first `loaded`, with `rows` as one more segment.

    That takes in the last segments of similar size, so that few remain.
    """
    codebook, kept = whole.codebook, whole.slices[loaded:]
    live = bitsets.as_mask(whole.live.numbers, whole.first_numbers[loaded], whole.documents)
    size, runs = len(rows["codes"]) + rows.count, [rows.run()]
    while kept and (last := kept[-1].segment).vectors <= _MERGE_RATIO * size:
        live, own = np.split(live, [len(live) - last.documents])
        runs.insert(0, Rows(last.arrays, codebook).take(own).run())
        size += last.vectors
        kept.pop()
    arrays = Rows.join(runs, codebook).arrays
    segment = Segment("", arrays)
    lists = invert([RowRange(segment.codes, segment.row_offsets, 0)], codebook.ncentroids)
    arrays["cell_offsets"], arrays["cell_documents"] = lists
    slices = [*kept, SegmentSlice(segment, 0, segment.documents)]
    return DocumentMap.of(codebook, slices).without(np.flatnonzero(~live))
