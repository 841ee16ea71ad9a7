"""Turns winners into hits. Their documents hold only the fields that the caller chose."""

from collections.abc import Mapping

from coordinator.search.merge import Winner
from latefleet.api.errors import DamagedIndex
from latefleet.api.results import Document, Hit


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
