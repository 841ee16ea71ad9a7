"""Merges shards' hits. A whole batch is merged at once, as columns of arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from latefleet.api.filters import Filter, filter_warnings
from latefleet.api.shard_results import Contents, ShardResults

Item = TypeVar("Item")


class Reply(NamedTuple):
    shard: int
    queries: np.ndarray  # int64: the queries of the batch that the shard was sent
    results: ShardResults


@dataclass(slots=True)
class Hits:
    """The hits of a batch of queries. Every column has one value for each hit."""

    queries: np.ndarray  # int64: whose hit it is
    shards: np.ndarray  # int64
    ids: Sequence[str]
    scores: np.ndarray  # float64
    contents: Contents | None = None

    @classmethod
    def of(cls, replies: Iterable[Reply]) -> "Hits":
        return cls.join(
            [
                cls(
                    queries.repeat(own.offsets[1:] - own.offsets[:-1]),
                    np.full(len(own.ids), shard),
                    own.ids,
                    own.scores,
                    own.contents,
                )
                for shard, queries, own in replies
            ]
        )

    @classmethod
    def join(cls, parts: list["Hits"]) -> "Hits":
        """Either all of the parts have contents, or none has."""
        if len(parts) < 2:
            return parts[0] if parts else cls(_NONE, _NONE, [], np.zeros(0))
        stored = [part.contents for part in parts if part.contents]
        spans = [each.spans for each in stored if each.spans is not None]
        return cls(
            np.concatenate([part.queries for part in parts]),
            np.concatenate([part.shards for part in parts]),
            _chained(part.ids for part in parts),
            np.concatenate([part.scores for part in parts]),
            Contents(
                np.concatenate([each.sizes for each in stored]),
                np.concatenate([each.loaded for each in stored]),
                _chained(each.texts for each in stored),
                _chained(each.metadata for each in stored),
                _chained(each.vectors for each in stored),
                np.concatenate(spans) if spans else None,
                _chained(each.passage_texts for each in stored),
                _chained(each.passages for each in stored),
            )
            if stored
            else None,
        )

    def take(self, chosen: np.ndarray) -> "Hits":
        """`chosen` holds indices."""
        at, stored = chosen.tolist(), self.contents
        return Hits(
            self.queries[chosen],
            self.shards[chosen],
            _taken(self.ids, at),
            self.scores[chosen],
            stored
            and Contents(
                stored.sizes[chosen],
                stored.loaded[chosen],
                _taken(stored.texts, at),
                _taken(stored.metadata, at),
                _taken(stored.vectors, at),
                None if stored.spans is None else stored.spans[chosen],
                _taken(stored.passage_texts, at),
                _taken(stored.passages, at),
            ),
        )

    def distinct(self) -> np.ndarray:
        """The index of each query's last hit on each document."""
        pairs = zip(self.queries.tolist(), self.ids, strict=True)
        return np.fromiter({pair: at for at, pair in enumerate(pairs)}.values(), np.int64)

    def offsets(self, queries: int) -> list[int]:
        """Where each query's hits start, and where the last's end. They must be in that order."""
        if queries == 1:
            return [0, len(self.ids)]
        return self.queries.searchsorted(np.arange(queries + 1)).tolist()


_NONE = np.zeros(0, np.int64)


class Ranking(NamedTuple):
    order: np.ndarray  # the indices of hits: by query, and then best first
    ranks: np.ndarray  # in that order: each hit's rank among its query's, from 0

    def best(self, k: int) -> np.ndarray:
        return self.order[self.ranks < k]


def rank(hits: Hits, ties_by_id: bool = True) -> Ranking:
    order = np.lexsort((-hits.scores, hits.queries))
    queries = hits.queries[order]
    if ties_by_id:
        scores = hits.scores[order]
        if len(ties := (scores[1:] == scores[:-1]).nonzero()[0]):
            tied = sorted(
                {*order[ties].tolist(), *order[ties + 1].tolist()}, key=hits.ids.__getitem__
            )
            by_id = np.zeros(len(order), np.int64)
            by_id[tied] = np.arange(len(tied))
            order = np.lexsort((by_id, -hits.scores, hits.queries))
    return Ranking(order, np.arange(len(order)) - queries.searchsorted(queries))


def finalists(hits: Hits, ranking: Ranking, margins: np.ndarray, k: int) -> np.ndarray:
    """The indices of the best `k` estimates, a few more, and all that are close to the k-th.

    `margins` has one for each hit, as in ShardResults. Estimates run low, so they are never cut
    against the exact scores that some shards give.
    """
    count, chosen = k + 1 + k // 10, margins >= 0
    estimates = ranking.order[chosen[ranking.order]]
    if len(estimates):
        queries, scores = hits.queries[estimates], hits.scores[estimates]
        first, stop = queries.searchsorted(queries), queries.searchsorted(queries, "right")
        kth, last = (scores[np.minimum(first + n, stop) - 1] for n in (k, count))
        chosen[estimates] = scores >= np.minimum(last, kth - margins[estimates])
    chosen[ranking.best(count)] = True
    return chosen.nonzero()[0]


def merged_warnings(filter_: Filter, replies: Iterable[Reply]) -> list[str]:
    """Warns of conditions that no shard's documents could meet, given a reply from each."""
    types: dict[str, set[str]] = {name: set() for name in filter_.fields}
    known: set[str] = set()
    for _, _, results in replies:
        known.update(results.known_fields)
        for name, found in (results.field_types or {}).items():
            types[name].update(found)
    return filter_warnings(filter_, types, known)


def _chained(columns: Iterable[Sequence[Item]]) -> list[Item]:
    return list(chain.from_iterable(columns))


def _taken(column: Sequence[Item], at: list[int]) -> list[Item]:
    return [column[each] for each in at] if column else []
