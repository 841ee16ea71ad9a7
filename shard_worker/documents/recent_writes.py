"""Holds the documents written since the last compaction, as a few segments in memory."""

from zlib import crc32

import numpy as np

from latefleet.codec.codebook import Codebook
from latefleet.index.postings import MAX_SEGMENT_DOCUMENTS, invert
from latefleet.index.rows import Rows
from latefleet.index.segment import Segment
from shard_worker.documents.document_map import SegmentSlice

_MERGE_RATIO = 4


def owned(rows: Rows, shard_number: int, shards: int) -> Rows:
    """The upserts that belong to one shard. A hash of the id decides, however they are batched."""
    owners = np.array([crc32(id_.encode()) % shards for id_ in rows.ids], np.int64)
    return rows.without_raw().take((owners == shard_number) & (rows["deleted"] == 0))


def extend(
    slices: list[SegmentSlice], live: np.ndarray, rows: Rows, codebook: Codebook
) -> tuple[list[SegmentSlice], np.ndarray]:
    """Adds `rows` as a segment, merging in the last ones of similar size so that few remain."""
    kept, size, end = list(slices), len(rows["codes"]) + rows.count, len(live)
    runs = [rows.run(0, rows.count)]
    while kept and (last := kept[-1].segment).vectors <= _MERGE_RATIO * size:
        arrays = {name: last.arrays[name] for name in rows.arrays}
        runs[:0] = Rows(arrays, codebook).runs(live[end - last.documents : end])
        size, end = size + last.vectors, end - last.documents
        kept.pop()
    joined = Rows.join(runs, codebook)
    pieces = np.arange(joined.count) // MAX_SEGMENT_DOCUMENTS
    for at in range(pieces[-1] + 1):
        piece = joined.take(pieces == at)
        bounds, entries = invert(piece["codes"], piece["offsets"], codebook.ncentroids)
        segment = Segment("", {**piece.arrays, "cell_offsets": bounds, "cell_documents": entries})
        kept.append(SegmentSlice(segment, 0, piece.count))
    return kept, np.concatenate([live[:end], np.ones(joined.count, bool)])
