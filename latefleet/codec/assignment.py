"""Finds each vector's centroid by searching its nearest centroid groups, as a query does."""

import numpy as np

from latefleet.simd.dots import (
    TILE,
    WORD,
    aligned,
    as_rows,
    empty_blocks,
    lane_scale,
    put_lane,
    quantise,
    score_tile,
)
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import (
    LANES,
    address_of,
    convert,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
)

GROUPS_SEARCHED = 6
MAX_GROUP_SIZE = 2**16  # a key is score * 2**16 + position, so that one maximum finds both
_NO_KEY = -(2**31)
_ROWS_AHEAD = 64  # a large codebook's centroids come from memory, not from a cache


class Assigner:
    """Nearest-centroid search over int8 centroids that are stored group by group."""

    def __init__(self, centroids: np.ndarray, centres: np.ndarray, offsets: np.ndarray) -> None:
        self.centroid_rows = as_rows(centroids)
        self.centre_rows = as_rows(centres)
        self.group_offsets = np.array(offsets, np.int64)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """float32 [n, dim] to int64 [n]. A vector's centroid does not depend on the others."""
        block = empty_blocks(1, vectors.shape[1])[0]
        keys = aligned((GROUPS_SEARCHED, LANES), np.int32)
        most_rows = max(len(self.group_offsets), np.diff(self.group_offsets).max())
        scores = aligned((most_rows + TILE, LANES), np.int16)
        rows = (self.centroid_rows, self.centre_rows)
        return _assign(vectors, *rows, self.group_offsets, block, keys, scores)


@inner
def _score_rows(
    rows: np.ndarray, count: int, block: np.ndarray, dim: int, keys: np.ndarray, scores: np.ndarray
) -> None:
    """Fills `scores` for the first `count` rows, and keys [depth, 32] with each lane's best tiles.

    A lane's `depth` best rows lie in those tiles. Ranking whole tiles takes no branch.
    """
    keys[:] = _NO_KEY
    stride, line = rows.shape[1], LANES * 2
    for first in range(0, count, TILE):
        ahead = address_of(rows) + (first + _ROWS_AHEAD) * stride
        for address in range(ahead, ahead + TILE * stride, 64):
            prefetch(address)
        out = address_of(scores) + first * line
        score_tile(address_of(rows) + first * stride, stride, address_of(block), dim, out)
        for row in range(count - first, TILE):
            store(out + row * line, splat(-(2**15), np.int16))
        best = load(out, np.int16)
        for row in range(1, TILE):
            best = maximum(best, load(out + row * line, np.int16))
        key = convert(best, np.int32) * splat(MAX_GROUP_SIZE, np.int32) + splat(first, np.int32)
        for slot in range(address_of(keys), address_of(keys) + len(keys) * LANES * 4, LANES * 4):
            held = load(slot, np.int32)
            store(slot, maximum(held, key))
            key = minimum(held, key)


@inner
def _best_rows(keys: np.ndarray, scores: np.ndarray, lane: int, best: np.ndarray) -> None:
    """Fills `best` with the keys of a lane's best rows, best first, from its best tiles."""
    best[:] = _NO_KEY
    for slot in range(len(best)):
        if keys[slot, lane] == _NO_KEY:
            break
        first = keys[slot, lane] % MAX_GROUP_SIZE
        for row in range(first, first + TILE):
            key = scores[row, lane] * MAX_GROUP_SIZE + row
            if len(best) == 1 or key >= keys[len(best) - 1, lane]:
                for place in range(len(best)):
                    best[place], key = max(best[place], key), min(best[place], key)


@kernel
def _assign(
    vectors: np.ndarray,
    centroid_rows: np.ndarray,
    centre_rows: np.ndarray,
    group_offsets: np.ndarray,
    block: np.ndarray,
    keys: np.ndarray,
    scores: np.ndarray,
) -> np.ndarray:
    count, dim = vectors.shape
    groups = len(group_offsets) - 1
    depth = min(len(keys), groups)
    quantised = np.zeros((count, centroid_rows.shape[1]), np.int8)
    words = quantised.view(WORD)
    sums = np.empty(count, np.int64)
    nearest = np.empty((count, depth), np.int32)
    starts = np.zeros(groups + 2, np.int64)
    for first in range(0, count, LANES):
        lanes = min(LANES, count - first)
        for at in range(first, first + lanes):
            sums[at] = quantise(vectors[at], lane_scale(vectors[at]), quantised[at])
            put_lane(block, at - first, words[at], sums[at])
        _score_rows(centre_rows, groups, block, dim, keys[:depth], scores)
        for lane in range(lanes):
            _best_rows(keys, scores, lane, nearest[first + lane])
            for slot in range(depth):
                nearest[first + lane, slot] %= MAX_GROUP_SIZE
                starts[nearest[first + lane, slot] + 2] += 1

    # A counting sort by group, so that a group's centroids are scored against 32 vectors at a time.
    for group in range(groups):
        starts[group + 2] += starts[group + 1]
    visitors = np.empty(count * depth, np.int32)
    for at in range(count):
        for group in nearest[at]:
            visitors[starts[group + 1]] = at
            starts[group + 1] += 1

    codes = np.zeros(count, np.int64)
    best = np.full(count, _NO_KEY, np.int32)
    found = np.empty(1, np.int32)
    for group in range(groups):
        low, high = group_offsets[group], group_offsets[group + 1]
        for first in range(starts[group], starts[group + 1], LANES):
            lanes = min(LANES, starts[group + 1] - first)
            for lane in range(lanes):
                ahead = visitors[min(first + lanes + lane, len(visitors) - 1)]
                for byte in range(0, dim, 64):
                    prefetch(address_of(words) + ahead * words.strides[0] + byte)
                put_lane(block, lane, words[visitors[first + lane]], sums[visitors[first + lane]])
            _score_rows(centroid_rows[low:], high - low, block, dim, keys[:1], scores)
            for lane in range(lanes):
                _best_rows(keys, scores, lane, found)
                at = visitors[first + lane]
                if found[0] > best[at]:
                    best[at], codes[at] = found[0], low + found[0] % MAX_GROUP_SIZE
    return codes
