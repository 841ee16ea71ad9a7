"""Divides an index among any number of shards."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from latefleet.api.errors import InvalidArgument

if TYPE_CHECKING:
    from latefleet.index.manifest import SegmentRecord
    from latefleet.index.reader import Index


@dataclass(frozen=True, slots=True)
class DocumentRange:
    """The documents at positions `start` to `stop` (exclusive) of a segment."""

    segment: str
    start: int
    stop: int


def split(index: "Index", shards: int) -> list[list[DocumentRange]]:
    """Gives each shard consecutive documents, with as equal a number of vectors as possible."""
    if shards < 1:
        raise InvalidArgument(f"shards must be at least 1, not {shards}")
    ranges: list[list[DocumentRange]] = [[] for _ in range(shards)]
    vectors_before, stored = 0, sum(segment.vectors for segment in index.manifest.segments)
    for segment in index.manifest.segments:
        owner, start = partial(_owner, index, segment, vectors_before, stored, shards), 0
        while start < segment.documents:
            stop = bisect_right(range(segment.documents), owner(start), start, key=owner)
            ranges[owner(start)].append(DocumentRange(segment.name, start, stop))
            start = stop
        vectors_before += segment.vectors
    return ranges


def _owner(
    index: "Index", segment: "SegmentRecord", before: int, stored: int, shards: int, position: int
) -> int:
    """Cuts the vectors into equal parts; a document goes to the part with its middle vector."""

    def part(doubled_vector: int) -> int:
        return min((2 * before + doubled_vector) * shards // max(1, 2 * stored), shards - 1)

    if part(0) == part(2 * segment.vectors):  # then its offsets need not be downloaded
        return part(0)
    return part(int(index.offsets(segment.name)[position : position + 2].sum()))


def shard_sizes(index: "Index", shards: int) -> list[tuple[int, int]]:
    """The documents and vectors that each shard maps."""
    records = {segment.name: segment for segment in index.manifest.segments}

    def vectors(each: DocumentRange) -> int:
        if each.stop - each.start == records[each.segment].documents:
            return records[each.segment].vectors
        offsets = index.offsets(each.segment)
        return int(offsets[each.stop] - offsets[each.start])

    return [
        (sum(each.stop - each.start for each in ranges), sum(map(vectors, ranges)))
        for ranges in split(index, shards)
    ]
