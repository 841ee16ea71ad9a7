"""Reads the winners' documents from shards, and keeps an answer within its limit of bytes."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from coordinator.search.call import Call
from coordinator.search.merge import Hits
from coordinator.search.shards import Session
from latefleet.api.errors import DamagedIndex
from latefleet.api.results import Document
from latefleet.api.settings import MAX_ANSWER_BYTES
from latefleet.api.shard_results import Contents
from latefleet.api.specs import NO_FIELDS, FieldSelection, check_answer

_HEAVY_BYTES = 2**24


class AnswerBudget:
    """The bytes that the answers to one batch may still take."""

    def __init__(self, allow_fewer: bool) -> None:
        """With `allow_fewer`, a batch that runs out of bytes ends early instead of failing."""
        self._left, self._allow_fewer = MAX_ANSWER_BYTES, allow_fewer

    def count_fitting(self, sizes: list[int]) -> int:
        """How many of the next answers, which have these sizes, can be given."""
        count = bisect_right(list(accumulate(sizes)), self._left)
        if count < len(sizes):
            check_answer(sizes[count])
            if not self._allow_fewer:
                check_answer(MAX_ANSWER_BYTES - self._left + sum(sizes))
        return count

    def spend(self, size: int) -> None:
        self._left -= size


class Fetch:
    """Learns the sizes of documents before it reads them, so that too many are never read.

    Small documents come along with their sizes, so most answers need no further request. The
    documents of a shard that a partial search has lost are left out.
    """

    def __init__(
        self,
        session: Session,
        fields: FieldSelection,
        call: Call,
        queries: Sequence[np.ndarray] = (),
    ) -> None:
        """`queries` are the vectors that the hits were found with, if their passages are wanted."""
        self._session, self._fields, self._call, self._queries = session, fields, call, queries

    def measure(self, hits: Hits) -> np.ndarray:
        """The bytes of each hit's document."""
        count = len(hits.ids)
        if hits.contents is None:
            sizes, loaded = np.zeros(count, np.int64), np.full(count, self._fields == NO_FIELDS)
            hits.contents = Contents(sizes, loaded, [b""] * count, [b""] * count)
            if not loaded.all():
                self._load(hits, self._fields)
        return hits.contents.sizes

    def read(self, hits: Hits, size: int) -> None:
        """Completes the contents of hits that were measured at `size` bytes, which must fit."""
        if size > _HEAVY_BYTES:
            self._call.mark_heavy()
        assert hits.contents is not None
        if not all(hits.contents.loaded.tolist()):
            self._load(hits, self._fields._replace(unbounded=True))

    def read_checked(self, hits: Hits, other_bytes: int = 0) -> None:
        """The same for one answer. Refuses if the documents and `other_bytes` pass the limit."""
        size = other_bytes + int(self.measure(hits).sum())
        check_answer(size)
        self.read(hits, size)

    def _load(self, hits: Hits, fields: FieldSelection) -> None:
        stored = hits.contents
        assert stored is not None
        # Only a rescore knows which passage is the best, so it must find or cut the passage.
        rescores = bool(self._queries) and fields.has_passage
        rescores &= stored.spans is None or not fields.has("text")
        asked = hits.queries if rescores else np.zeros_like(hits.queries)
        places: dict[int, dict[int, dict[str, list[int]]]] = {}  # by shard, query and id
        lacking = np.flatnonzero(~stored.loaded)
        columns = (each.tolist() for each in (lacking, hits.shards[lacking], asked[lacking]))
        for at, shard, n in zip(*columns, strict=True):
            if shard not in self._session.missing:
                places.setdefault(shard, {}).setdefault(n, {}).setdefault(hits.ids[at], []).append(
                    at
                )
        if rescores:
            finalists = {
                shard: [(self._queries[n], list(ids)) for n, ids in own.items()]
                for shard, own in places.items()
            }
            replies = self._session.rescore(finalists, None, fields)
        else:
            replies = self._session.get(
                {n: list(own[0]) for n, own in places.items()}, None, fields
            )
        for shard, results in replies.items():
            to, rows = list[int](), list[int]()
            bounds = pairwise(results.offsets.tolist())
            for wanted, (start, stop) in zip(places[shard].values(), bounds, strict=True):
                if absent := wanted.keys() - set(results.ids[start:stop]):
                    raise DamagedIndex(f"shard {shard} ranked {min(absent)!r} but does not hold it")
                for row in range(start, stop):
                    to += wanted[results.ids[row]]
                    rows += [row] * (len(to) - len(rows))
            assert results.contents is not None
            sent = results.contents
            if self._queries and not rescores:  # the hits' own spans are the best passages'
                sent = replace(sent, spans=None)
            stored = hits.contents = _overwritten(stored, to, sent, rows)


def _overwritten(stored: Contents, to: list[int], sent: Contents, rows: list[int]) -> Contents:
    """A copy of `stored`, with those rows of each column that was sent."""
    count, columns = len(stored.sizes), dict[str, Any]()
    for name in Contents.__slots__:
        old, new = getattr(stored, name), getattr(sent, name)
        if isinstance(new, np.ndarray):
            columns[name] = (
                np.zeros((count, *new.shape[1:]), new.dtype) if old is None else old.copy()
            )
            columns[name][to] = new[rows]
        elif new:
            columns[name] = column = list(old or [new[0][:0]] * count)
            for at, row in zip(to, rows, strict=True):
                column[at] = new[row]
    return replace(stored, **columns)


def documents_of(hits: Hits, fields: FieldSelection) -> list[Document]:
    """Of hits that were read."""
    assert hits.contents is not None
    stored = hits.contents
    # One list parses faster than its items would.
    metadata = json.loads(b"[%b]" % b",".join([each or b"{}" for each in stored.metadata]))
    texts, vectors = map(bytes.decode, stored.texts), vectors_of(stored, fields)
    return list(map(Document, hits.ids, texts, metadata, vectors))


def vectors_of(stored: Contents, fields: FieldSelection) -> Sequence[np.ndarray | None]:
    if fields.only_given and stored.spans is not None:
        is_given = (stored.spans[:, 0] < 0).tolist()
        return [own if given else None for own, given in zip(stored.vectors, is_given, strict=True)]
    return stored.vectors if fields.vectors else [None] * len(stored.sizes)
