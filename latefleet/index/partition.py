"""Divides an index among any number of shards."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import TYPE_CHECKING

from latefleet.api.errors import InvalidArgument

if TYPE_CHECKING:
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
        offsets, start = index.offsets(segment.name), 0

        def owner(position: int) -> int:
            """Cuts the vectors into equal parts; a document goes to the one with its middle."""
            doubled_middle = 2 * vectors_before + int(offsets[position : position + 2].sum())  # noqa: B023
            return min(doubled_middle * shards // max(1, 2 * stored), shards - 1)

        while start < segment.documents:
            stop = bisect_right(range(segment.documents), owner(start), start, key=owner)
            ranges[owner(start)].append(DocumentRange(segment.name, start, stop))
            start = stop
        vectors_before += segment.vectors
    return ranges


def shard_sizes(index: "Index", shards: int) -> list[tuple[int, int]]:
    """The documents and vectors that each shard maps."""

    def vectors(each: DocumentRange) -> int:
        offsets = index.offsets(each.segment)
        return int(offsets[each.stop] - offsets[each.start])

    return [
        (sum(each.stop - each.start for each in ranges), sum(map(vectors, ranges)))
        for ranges in split(index, shards)
    ]
