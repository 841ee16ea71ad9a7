"""The option `explain`: fetches the vectors of hits, and fills in their matches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from coordinator.diagnostics.matches import Origin, find_matches
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import Winner
from coordinator.search.shards import Session
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery
from latefleet.api.results import Document, Hit
from latefleet.api.settings import MAX_ANSWER_BYTES
from latefleet.api.specs import FieldSelection, SearchSpec
from latefleet.index.lookup import locate
from latefleet.index.manifest import SegmentRecord, WalFile
from latefleet.index.reader import Index

_MOST_MATCHES = 512_000
_FETCHED_AT_ONCE = 32
_WITH_VECTORS = FieldSelection(("text",), vectors=True)


def fetch_vectors(session: Session, winners: list[Winner], call: Call) -> Iterator[Document | None]:
    """Each winner with its vectors, fetched a few at a time. None if its shard has been lost."""
    for start in range(0, len(winners), _FETCHED_AT_ONCE):
        some = [[winner] for winner in winners[start : start + _FETCHED_AT_ONCE]]
        fetch = Fetch(session, _WITH_VECTORS, call)
        if (size := sum(fetch.measure(some))) <= MAX_ANSWER_BYTES:
            documents = fetch.read(some, size)
            yield from (documents.get(winner[0]) for [winner] in some)
        else:
            for alone in some:
                yield Fetch(session, _WITH_VECTORS, call).read_checked(alone).get(alone[0][0])


def explain(
    view: IndexView,
    query: CheckedQuery,
    spec: SearchSpec,
    vectors: np.ndarray,
    factor: float,
    hits: list[Hit],
    documents: Iterable[Document | None],
    call: Call,
) -> None:
    """`vectors` are the query's, and `factor` scaled their scores. Each hit has a document."""
    if len(hits) * len(vectors) > _MOST_MATCHES:
        raise InvalidArgument(
            f"explain takes at most {_MOST_MATCHES:,} hits times query vectors; lower k"
        )
    tokens, origin = [""] * len(vectors), None
    if encoder := view.encoding.loaded:
        build = view.index.manifest.build
        origin = Origin(encoder, build.get("truncate"), build.get("pool", 1))
        if isinstance(query, str):
            tokens = encoder.tokenizer.query_tokens(query, spec.query_maxlen)
    given = _given_as_vectors(view.index, [hit.id for hit in hits]) if origin else set()
    for hit, document in zip(hits, documents, strict=True):
        if document:
            own = origin and replace(origin, is_given=hit.id in given)
            hit.matches = find_matches(
                vectors, tokens, document.text, document.vectors, own, factor, call
            )


def _given_as_vectors(index: Index, ids: list[str]) -> set[str]:
    def flags(record: SegmentRecord | WalFile) -> np.ndarray | None:
        if isinstance(record, WalFile):
            return index.rows(record)["given"]
        return index.column(record.name, "given") if "given" in record.group.arrays else None

    records: list[SegmentRecord | WalFile] = [*index.manifest.segments, *index.manifest.changes]
    if not any(each is not None and each.any() for each in map(flags, records)):
        return set()  # which saves making the lookup tables of `locate`
    return {
        id_
        for id_, place in locate(index, ids).items()
        if (given := flags(place.record)) is not None and given[place.position]
    }
