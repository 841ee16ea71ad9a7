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
    lanes_at_least,
    load,
    maximum,
    minimum,
    splat,
    store,
)

GROUPS_SEARCHED = 6
MAX_GROUP_SIZE = 2**16  # a key is score * 2**16 + position, so that one maximum finds both
_NO_KEY = -(2**31)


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
        scores = aligned((TILE, LANES), np.int16)
        rows = (self.centroid_rows, self.centre_rows)
        return _assign(vectors, *rows, self.group_offsets, block, keys, scores)


@inner
def _keep_best(
    rows: np.ndarray, count: int, block: np.ndarray, dim: int, keys: np.ndarray, scores: np.ndarray
) -> None:
    """Fills keys [depth, 32] with each lane's best of the first `count` rows, best first."""
    keys[:] = _NO_KEY
    stride = rows.shape[1]
    worst = address_of(keys) + (len(keys) - 1) * LANES * 4
    for first in range(0, count, TILE):
        tile = address_of(rows) + first * stride
        score_tile(tile, stride, address_of(block), dim, address_of(scores))
        for row in range(min(TILE, count - first)):
            score = convert(load(address_of(scores) + row * LANES * 2, np.int16), np.int32)
            key = score * splat(MAX_GROUP_SIZE, np.int32) + splat(first + row, np.int32)
            if len(keys) > 1 and not lanes_at_least(key, load(worst, np.int32)):
                continue
            for slot in range(address_of(keys), worst + 1, LANES * 4):
                held = load(slot, np.int32)
                store(slot, maximum(held, key))
                key = minimum(held, key)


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
        _keep_best(centre_rows, groups, block, dim, keys[:depth], scores)
        for lane in range(lanes):
            for slot in range(depth):
                group = keys[slot, lane] % MAX_GROUP_SIZE
                nearest[first + lane, slot] = group
                starts[group + 2] += 1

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
    for group in range(groups):
        low, high = group_offsets[group], group_offsets[group + 1]
        for first in range(starts[group], starts[group + 1], LANES):
            batch = visitors[first : min(first + LANES, starts[group + 1])]
            for lane, at in enumerate(batch):
                put_lane(block, lane, words[at], sums[at])
            _keep_best(centroid_rows[low:], high - low, block, dim, keys[:1], scores)
            for lane, at in enumerate(batch):
                if keys[0, lane] > best[at]:
                    best[at] = keys[0, lane]
                    codes[at] = low + keys[0, lane] % MAX_GROUP_SIZE
    return codes
