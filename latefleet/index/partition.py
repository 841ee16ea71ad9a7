"""Divides an index among any number of shards."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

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
        offsets = index.offsets(segment.name)
        # Cut the vectors into equal parts; a document goes to the part with its middle vector.
        doubled_middles = 2 * vectors_before + offsets[:-1] + offsets[1:]
        owners = np.minimum(doubled_middles * shards // max(1, 2 * stored), shards - 1)
        for shard, start, count in zip(
            *np.unique(owners, return_index=True, return_counts=True), strict=True
        ):
            ranges[shard].append(DocumentRange(segment.name, int(start), int(start + count)))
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
