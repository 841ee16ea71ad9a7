"""The option `explain`: fetches the vectors of hits, and fills in their matches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from coordinator.diagnostics.matches import Origin, find_matches
from coordinator.search.answer import Answer
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch, documents_of
from coordinator.search.merge import Hits
from coordinator.search.shards import Session
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery
from latefleet.api.results import Document
from latefleet.api.settings import MAX_ANSWER_BYTES
from latefleet.api.specs import FieldSelection, SearchSpec
from latefleet.index.lookup import locate
from latefleet.index.manifest import ChangesFile, SegmentRecord
from latefleet.index.reader import Index

_MOST_MATCHES = 512_000
_FETCHED_AT_ONCE = 32
_WITH_VECTORS = FieldSelection(("text",), vectors=True)


def fetch_vectors(session: Session, answer: Answer, call: Call) -> Iterator[Document | None]:
    """Each hit with its vectors, fetched a few at a time. None if its shard has been lost."""
    fetch, count = Fetch(session, _WITH_VECTORS, call), len(answer.ids)
    hits = Hits(np.zeros(count, np.int64), answer.shards, answer.ids, np.zeros(count))
    for start in range(0, count, _FETCHED_AT_ONCE):
        some = hits.take(np.arange(start, min(start + _FETCHED_AT_ONCE, count)))
        fits = fetch.measure(some).sum() <= MAX_ANSWER_BYTES
        for chosen in np.split(np.arange(len(some.ids)), 1 if fits else len(some.ids)):
            fetch.read_checked(part := some.take(chosen))
            yield from documents_of(part)


def explain(
    view: IndexView,
    query: CheckedQuery,
    spec: SearchSpec,
    vectors: np.ndarray,
    factor: float,
    answer: Answer,
    documents: Iterable[Document | None],
    call: Call,
) -> None:
    """`vectors` are the query's, and `factor` scaled their scores. Each hit has a document."""
    if len(answer.ids) * len(vectors) > _MOST_MATCHES:
        raise InvalidArgument(
            f"explain takes at most {_MOST_MATCHES:,} hits times query vectors; lower k"
        )
    tokens, origin = [""] * len(vectors), None
    if encoder := view.encoding.loaded:
        build = view.index.manifest.build
        origin = Origin(encoder, build.get("truncate"), build.get("pool", 1))
        if isinstance(query, str):
            tokens = encoder.tokenizer.query_tokens(query, spec.query_maxlen)
    given = _given_as_vectors(view.index, list(answer.ids)) if origin else set()
    for id_, document in zip(answer.ids, documents, strict=True):
        own = origin and replace(origin, is_given=id_ in given)
        answer.matches.append(
            find_matches(vectors, tokens, document.text, document.vectors, own, factor, call)
            if document
            else []
        )


def _given_as_vectors(index: Index, ids: list[str]) -> set[str]:
    def flags(record: SegmentRecord | ChangesFile) -> np.ndarray | None:
        if isinstance(record, ChangesFile):
            return index.rows(record)["given"]
        return index.column(record.name, "given") if "given" in record.group.arrays else None

    records: list[SegmentRecord | ChangesFile] = [*index.manifest.segments, *index.manifest.changes]
    if not any(each is not None and each.any() for each in map(flags, records)):
        return set()  # which saves making the lookup tables of `locate`
    return {
        id_
        for id_, place in locate(index, ids).items()
        if (given := flags(place.record)) is not None and given[place.position]
    }
