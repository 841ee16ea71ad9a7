"""Reads the winners' documents from shards, and keeps an answer within its limit of bytes."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Mapping
from itertools import accumulate

from coordinator.search.call import Call
from coordinator.search.merge import Winner
from coordinator.search.shards import Session
from latefleet.api.errors import DamagedIndex
from latefleet.api.results import Document, Hit, ShardResult
from latefleet.api.settings import MAX_ANSWER_BYTES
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

    def __init__(self, session: Session, fields: FieldSelection, call: Call) -> None:
        self._session, self._fields, self._call = session, fields, call
        self._sizes: dict[str, int] = {}
        self._documents: dict[str, Document] = {}

    def add(self, results: Iterable[ShardResult]) -> None:
        """Takes the sizes and documents that came with shards' results."""
        for result in results:
            self._sizes.update(zip(result.ids, result.sizes, strict=False))
            for document in result.documents:
                self._documents[document.id] = document

    def measure(self, rankings: list[list[Winner]]) -> list[int]:
        """The bytes of each ranking's documents, with a repeated one counted each time."""
        self._get_unknown(rankings, self._sizes, self._fields)
        sizes = self._sizes
        return [sum([sizes.get(winner[0], 0) for winner in ranking]) for ranking in rankings]

    def read(self, rankings: list[list[Winner]], size: int) -> dict[str, Document]:
        """The documents of rankings that `measure` found to take `size` bytes, which must fit."""
        if size > _HEAVY_BYTES:
            self._call.mark_heavy()
        if len(self._documents) < len(self._sizes):
            self._get_unknown(rankings, self._documents, self._fields._replace(unbounded=True))
        return self._documents

    def read_checked(self, winners: list[Winner], other_bytes: int = 0) -> dict[str, Document]:
        """The documents of one answer. Refuses if they and `other_bytes` pass the limit."""
        size = other_bytes + self.measure([winners])[0]
        check_answer(size)
        return self.read([winners], size)

    def _get_unknown(
        self, rankings: list[list[Winner]], known: Container[str], fields: FieldSelection
    ) -> None:
        if self._fields == NO_FIELDS:
            return
        wanted: dict[int, dict[str, None]] = {}
        for ranking in rankings:
            for identifier, _, shard in ranking:
                if identifier not in known:
                    wanted.setdefault(shard, {})[identifier] = None
        if wanted:
            ids = {shard: list(distinct) for shard, distinct in wanted.items()}
            self.add(self._session.get(ids, fields).values())


def make_hits(
    winners: list[Winner],
    factor: float,
    documents: Mapping[str, Document],
    fields: tuple[str, ...] | None,
) -> list[Hit]:
    if fields == ():
        return [Hit(identifier, score * factor, "", {}) for identifier, score, _ in winners]
    hits = []
    for identifier, score, shard in winners:
        if (document := documents.get(identifier)) is None:
            raise DamagedIndex(f"shard {shard} ranked {identifier!r} but does not hold it")
        hits.append(Hit(identifier, score * factor, document.text, dict(document.metadata)))
    return hits
