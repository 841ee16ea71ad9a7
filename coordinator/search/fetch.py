"""Reads the winners' documents from shards, and keeps an answer within its limit of bytes."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np

from coordinator.search.call import Call
from coordinator.search.merge import Hits
from coordinator.search.shards import Session
from latefleet.api.errors import DamagedIndex
from latefleet.api.metadata import load_metadata
from latefleet.api.results import Document
from latefleet.api.settings import MAX_ANSWER_BYTES
from latefleet.api.shard_results import Contents
from latefleet.api.specs import NO_FIELDS, FieldSelection, check_answer

_HEAVY_BYTES = 2**24
_NO_VECTORS = np.zeros((0, 0), np.float32)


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

    def __init__(self, session: Session, fields: FieldSelection, call: Call) -> None:
        self._session, self._fields, self._call = session, fields, call

    def measure(self, hits: Hits) -> np.ndarray:
        """The bytes of each hit's document."""
        count = len(hits.ids)
        if hits.contents is None:
            sizes, loaded = np.zeros(count, np.int64), np.full(count, self._fields == NO_FIELDS)
            hits.contents = Contents(sizes, loaded, [b""] * count, [b""] * count)
            self._load(hits, self._fields)
        return hits.contents.sizes

    def read(self, hits: Hits, size: int) -> None:
        """Completes the contents of hits that were measured at `size` bytes, which must fit."""
        if size > _HEAVY_BYTES:
            self._call.mark_heavy()
        self._load(hits, self._fields._replace(unbounded=True))

    def read_checked(self, hits: Hits, other_bytes: int = 0) -> None:
        """The same for one answer. Refuses if the documents and `other_bytes` pass the limit."""
        size = other_bytes + int(self.measure(hits).sum())
        check_answer(size)
        self.read(hits, size)

    def _load(self, hits: Hits, fields: FieldSelection) -> None:
        assert hits.contents is not None
        if hits.contents.loaded.all():
            return
        lacking = np.flatnonzero(~hits.contents.loaded)
        wanted: dict[int, dict[str, list[int]]] = {}  # by shard and id, where it is among the hits
        for at, shard in zip(lacking.tolist(), hits.shards[lacking].tolist(), strict=True):
            if shard not in self._session.missing:
                wanted.setdefault(shard, {}).setdefault(hits.ids[at], []).append(at)
        sizes, loaded = hits.contents.sizes.copy(), hits.contents.loaded.copy()
        texts, metadata = list(hits.contents.texts), list(hits.contents.metadata)
        vectors = list(hits.contents.vectors or [_NO_VECTORS] * len(texts) * fields.vectors)
        replies = self._session.get({shard: list(ids) for shard, ids in wanted.items()}, fields)
        for shard, results in replies.items():
            if absent := wanted[shard].keys() - set(results.ids):
                raise DamagedIndex(f"shard {shard} ranked {min(absent)!r} but does not hold it")
            sent = results.contents
            assert sent is not None
            for n, id_ in enumerate(results.ids):
                for at in wanted[shard][id_]:
                    sizes[at], loaded[at] = sent.sizes[n], sent.loaded[n]
                    texts[at], metadata[at] = sent.texts[n], sent.metadata[n]
                    if vectors:
                        vectors[at] = sent.vectors[n]
        hits.contents = Contents(sizes, loaded, texts, metadata, vectors)


def documents_of(hits: Hits) -> list[Document | None]:
    """Of hits that were read. None where a partial search has lost the shard."""
    assert hits.contents is not None
    stored = hits.contents
    return [
        Document(
            id_,
            stored.texts[at].decode(),
            load_metadata(stored.metadata[at].decode()),
            stored.vectors[at] if stored.vectors else None,
        )
        if stored.loaded[at]
        else None
        for at, id_ in enumerate(hits.ids)
    ]
