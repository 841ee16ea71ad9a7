"""Reads documents from shards: their sizes first, so that too large an answer is never read."""

from collections.abc import Container, Iterable, Mapping

from coordinator.search.call import Call
from coordinator.search.merge import Winner
from coordinator.search.shards import Shards
from latefleet.api.errors import DamagedIndex
from latefleet.api.results import Document, Hit, ShardResult
from latefleet.api.specs import NO_FIELDS, FieldSelection, check_answer

_HEAVY_BYTES = 2**24


class Fetch:
    """Small documents come with their sizes, so that most answers need no round of their own.

    Documents of a shard that a partial search has lost are left out.
    """

    def __init__(self, shards: Shards, reading: FieldSelection, call: Call) -> None:
        self._shards, self._reading, self._call = shards, reading, call
        self._sizes: dict[str, int] = {}
        self._documents: dict[str, Document] = {}

    def note(self, results: Iterable[ShardResult]) -> None:
        """Takes what came with shards' answers."""
        for result in results:
            self._sizes.update(zip(result.ids, result.sizes, strict=False))
            for document in result.documents:
                self._documents[document.id] = document

    def measure(self, rankings: list[list[Winner]]) -> list[int]:
        """The bytes of each ranking's documents, with a repeated one counted each time."""
        self._get(rankings, self._sizes, self._reading)
        sizes = self._sizes
        return [sum([sizes.get(winner[0], 0) for winner in ranking]) for ranking in rankings]

    def read(self, rankings: list[list[Winner]], size: int) -> dict[str, Document]:
        """Rankings that were measured at `size`, and found to fit."""
        if size > _HEAVY_BYTES:
            self._call.step_aside()
        if len(self._documents) < len(self._sizes):
            self._get(rankings, self._documents, self._reading._replace(unbounded=True))
        return self._documents

    def checked(self, winners: list[Winner], more: int = 0) -> dict[str, Document]:
        """The documents of an answer that also holds `more` bytes."""
        size = more + self.measure([winners])[0]
        check_answer(size)
        return self.read([winners], size)

    def _get(
        self, rankings: list[list[Winner]], known: Container[str], reading: FieldSelection
    ) -> None:
        if self._reading == NO_FIELDS:
            return
        wanted: dict[int, dict[str, None]] = {}
        for ranking in rankings:
            for identifier, _, shard in ranking:
                if identifier not in known:
                    wanted.setdefault(shard, {})[identifier] = None
        if wanted:
            asks = {shard: list(ids) for shard, ids in wanted.items()}
            self.note(self._shards.get(asks, reading, self._call).values())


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
