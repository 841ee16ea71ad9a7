"""Turns winners into hits, with the fields that the caller chose."""

from collections.abc import Mapping

from coordinator.merge import Winner
from latefleet.errors import DamagedIndex
from latefleet.results import Document, Hit


def make_hits(
    winners: list[Winner],
    factor: float,
    documents: Mapping[str, Document],
    fields: tuple[str, ...] | None,
) -> list[Hit]:
    if fields == ():
        return [Hit(identifier, score * factor, "", {}) for identifier, score, _ in winners]
    keys = None
    if fields is not None and "metadata" not in fields:
        keys = [field.removeprefix("metadata.") for field in fields if field != "text"]
    hits = []
    for identifier, score, shard in winners:
        if (document := documents.get(identifier)) is None:
            raise DamagedIndex(f"shard {shard} ranked {identifier!r} but does not hold it")
        text, stored = (
            document.text if fields is None or "text" in fields else "",
            document.metadata,
        )
        metadata = dict(stored) if keys is None else {k: stored[k] for k in keys if k in stored}
        hits.append(Hit(identifier, score * factor, text, metadata))
    return hits
