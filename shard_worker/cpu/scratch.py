"""The working memory of one search. It is reused, so the hot path allocates nothing.

A *block* is 32 query vectors, one in each SIMD *lane*. A *tile* is 8 vectors scored against a block
at once. A *peak* is each lane's maximum over a tile, or over a *run* of a document's tokens.
"""

from typing import NamedTuple

import numpy as np

from latefleet.simd.dots import TILE, aligned, empty_blocks
from latefleet.simd.vectors import LANES
from shard_worker.cpu.tables import Cells

CHUNK = 2048  # tokens of a document whose scores are held at once
RUN = 8  # tokens that share a peak
WINDOW = 2**20  # the most rows that the gather works on at once
BUCKETS = 1024  # of rough scores, in which the prune orders its candidates
KEPT_PEAKS = 2**16  # for one document, over all blocks; if it has more, they are recomputed


class Query(NamedTuple):
    rotated: np.ndarray  # float32 [blocks * 32, padded dim]
    blocks: np.ndarray  # [blocks, ...]: the same in integers, packed for score_tile
    perfect: np.ndarray  # float64 [1]: the score of a document that holds these very vectors


class Probe(NamedTuple):
    """The probe's output. A table row scores a group centre, or a centroid of an opened group."""

    table: np.ndarray  # uint8 [blocks, rows, 32]
    table_rows: np.ndarray  # int32 [blocks, ncentroids]: own row if opened, else its group's
    groups: np.ndarray  # int32 [blocks, 1 + groups]: a count, then the opened groups
    cells: np.ndarray  # int32 [blocks, 1 + ncentroids]: a count, then the opened cells
    floors: np.ndarray  # uint8 [blocks, 32]: what a lane scores on a row in no opened cell
    background: np.ndarray  # int64 [1]: the query's score against the mean centroid


class Ranking(NamedTuple):
    """Working memory for choosing the best rows of the probe's table."""

    tile: np.ndarray  # int16 [TILE, 32]
    lift: np.ndarray  # int16 [32]: what is added to each lane's entries in the table
    peaks: np.ndarray  # uint8 [rows / TILE, 32]: each tile's maximum
    shortlist: np.ndarray  # uint8 [rows, 32]
    rows: np.ndarray  # int32 [rows]
    centroid_of: np.ndarray  # int32 [rows]
    quotas: np.ndarray  # int32 [32]


class Window(NamedTuple):
    """The gather's working memory."""

    cursors: np.ndarray  # int64 [blocks, ncentroids, 2]: an opened list's next entry, and its end
    best: np.ndarray  # uint8 [WINDOW, 32], by slot; all zero between uses
    slots: np.ndarray  # int32 [WINDOW]: one more than each row's slot; all zero between uses


class Scan(NamedTuple):
    """Working memory for the scan of outliers."""

    exact: np.ndarray  # float64 [bytes of a residual, 2, 16]: the score of each half of a byte
    tables: np.ndarray  # int8 [bytes of a residual, 2, 32]: the same, rounded, and twice over
    scores: np.ndarray  # int32 [32]
    found: np.ndarray  # int64 [1]: how many rows it put at the head of the prune's queue


class Candidates(NamedTuple):
    rows: np.ndarray  # int32
    rough: np.ndarray  # int32, followed by 32 zeros


class Pruning(NamedTuple):
    queue: np.ndarray  # int64: keys of candidates
    heap: np.ndarray  # int64: keys of the best k so far
    is_queued: np.ndarray  # bool [rows]; all false between uses
    buckets: np.ndarray  # int32 [BUCKETS]
    maxima: np.ndarray  # uint8 [blocks, 32]
    peaks: np.ndarray  # uint8 [runs, 32]: a document's, for every block if they fit, else for one
    runs: np.ndarray  # int32
    tokens: np.ndarray  # int32 [2, 2 * longest document]
    listed: np.ndarray  # bool [longest document]; all false between uses
    gaps: np.ndarray  # float64 [2, 3]: count, sum, sum of squares; of rough and centroid scores


class Scoring(NamedTuple):
    tile: np.ndarray  # uint8 [2 * TILE, stride]: decoded rows
    scores: np.ndarray  # int16 [blocks, CHUNK, 32]
    best: np.ndarray  # int16 [blocks, 32]
    tokens: np.ndarray  # int32 [2, CHUNK]
    vector: np.ndarray  # float32 [stride]: one stored vector
    exact: np.ndarray  # float32 [blocks * 32]


class Capacity(NamedTuple):
    """The sizes that a shard's working memory must hold. Only the pages used become resident."""

    rows: int
    longest: int  # row, in vectors

    def with_slack(self) -> "Capacity":
        """Adds headroom, so that the memory need not be reallocated after each write."""
        return Capacity(*(size + size // 16 + 256 for size in self))


class Scratch(NamedTuple):
    capacity: Capacity
    query: Query
    probed: Probe
    ranking: Ranking
    window: Window
    scan: Scan
    candidates: Candidates
    scoring: Scoring
    pruning: Pruning
    keys: np.ndarray  # int64: the documents still in the running
    margin: np.ndarray  # float64 [1]: how far below the k-th an estimate may lie, and still win
    clock: np.ndarray  # int64 [2]: the seconds and nanoseconds at which the last stage ended


def make_scratch(cells: Cells, capacity: Capacity, blocks: int) -> Scratch:
    documents, longest = capacity
    dim, width = cells.rotation.shape
    sizes = np.diff(cells.group_offsets)
    groups, ncentroids = len(sizes), int(sizes.sum())
    rows = groups + ncentroids + TILE * (groups + 1)
    stride = width + 2 * LANES  # decoding writes whole vectors, and may overrun a row

    rotated = aligned((blocks * LANES, width), np.float32)
    query = Query(rotated, empty_blocks(blocks, dim), np.zeros(1))
    probe = Probe(
        aligned((blocks, rows, LANES), np.uint8),
        np.tile(np.repeat(np.arange(groups, dtype=np.int32), sizes), (blocks, 1)),
        np.zeros((blocks, 1 + groups), np.int32),
        np.zeros((blocks, 1 + ncentroids), np.int32),
        aligned((blocks, LANES), np.uint8),
        np.zeros(1, np.int64),
    )
    ranking = Ranking(
        aligned((TILE, LANES), np.int16),
        aligned((LANES,), np.int16),
        aligned((rows // TILE + 1, LANES), np.uint8),
        aligned((rows, LANES), np.uint8),
        np.zeros(rows, np.int32),
        np.zeros(rows, np.int32),
        aligned((LANES,), np.int32),
    )
    window = Window(
        np.zeros((blocks, ncentroids, 2), np.int64),
        aligned((min(WINDOW, documents), LANES), np.uint8),
        np.zeros(min(WINDOW, documents), np.int32),
    )
    scan = Scan(
        np.zeros((width // 2, 2, 16)),
        aligned((width // 2, 2, LANES), np.int8),
        aligned((LANES,), np.int32),
        np.zeros(1, np.int64),
    )
    candidates = Candidates(*(aligned((documents + LANES,), np.int32) for _ in range(2)))
    scoring = Scoring(
        aligned((2 * TILE, stride), np.uint8),
        aligned((blocks, CHUNK, LANES), np.int16),
        aligned((blocks, LANES), np.int16),
        np.zeros((2, CHUNK), np.int32),
        aligned((stride,), np.float32),
        aligned((blocks * LANES,), np.float32),
    )
    runs = longest // RUN + 1
    pruning = Pruning(
        aligned((documents + LANES,), np.int64),
        np.zeros(documents + 1, np.int64),
        np.zeros(documents, bool),
        np.zeros(BUCKETS, np.int32),
        aligned((blocks, LANES), np.uint8),
        aligned((max(runs, min(blocks * runs, KEPT_PEAKS)), LANES), np.uint8),
        np.zeros(runs, np.int32),
        np.zeros((2, 2 * longest + 1), np.int32),
        np.zeros(longest, bool),
        np.zeros((2, 3)),
    )
    keys = aligned((documents + LANES,), np.int64)
    margin, clock = np.zeros(1), np.zeros(2, np.int64)
    stages = query, probe, ranking, window, scan, candidates, scoring, pruning
    return Scratch(capacity, *stages, keys, margin, clock)
