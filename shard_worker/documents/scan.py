"""Lists a shard's documents in the order of their ids."""

from bisect import bisect_right
from heapq import nsmallest

import numpy as np

from latefleet.index.derived import bitsets
from shard_worker.documents.document_map import SegmentSlice
from shard_worker.documents.document_set import DocumentSet

_MAX_STEP = 2**18  # of a segment's id order, examined at once
_ID_COST = 50  # entries of that order are passed over in the time that comparing one id takes


def next_numbers(scoped: DocumentSet, after: str, limit: int) -> np.ndarray:
    """The first `limit` documents whose ids come after `after`."""
    document_map, page = scoped.document_map, list[tuple[str, int]]()
    passed_over = document_map.documents * limit / max(limit, scoped.documents)
    if scoped.documents * _ID_COST < passed_over:  # as for one tenant among thousands
        numbers = bitsets.members(scoped.numbers)
        ids = document_map.ids(document_map.row_ranges(numbers)[0])
        later = (pair for pair in zip(ids, numbers.tolist(), strict=True) if pair[0] > after)
        return np.array([number for _, number in nsmallest(limit, later)], np.int64)
    for slice_, first in zip(document_map.slices, document_map.first_numbers, strict=False):
        last = page[-1][0] if len(page) == limit else None
        positions = _next_positions(slice_, scoped.numbers, first, after, last, limit)
        ids = slice_.segment.id_strings.at(positions.tolist())
        page += zip(ids, (positions + (first - slice_.start)).tolist(), strict=True)
        page = sorted(page)[:limit]
    return np.array([number for _, number in page], np.int64)


def _next_positions(
    slice_: SegmentSlice, numbers: np.ndarray, first: int, after: str, last: str | None, limit: int
) -> np.ndarray:
    segment, start, stop = slice_
    order, id_at = segment.id_order.positions, segment.id_strings.__getitem__
    at = bisect_right(order.data, after, key=id_at)
    end = len(order) if last is None else bisect_right(order.data, last, at, key=id_at)
    found, step = np.zeros(0, np.int64), limit
    while at < end and len(found) < limit:
        positions = order[at : min(at + step, end)].astype(np.int64)
        positions = positions[(start <= positions) & (positions < stop)]
        found = np.append(found, positions[bitsets.has(numbers, positions + (first - start))])
        at, step = at + step, min(4 * step, _MAX_STEP)
    return found[:limit]
