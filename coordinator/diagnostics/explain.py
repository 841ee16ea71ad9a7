"""The option `explain`: fetches the vectors of hits, and fills in their matches."""

from collections.abc import Iterable, Iterator

import numpy as np

from coordinator.diagnostics.matches import Encoded, Origin, best_passage, find_matches
from coordinator.search.answer import Answer
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import Hits
from coordinator.search.shards import Session
from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery
from latefleet.api.settings import MAX_ANSWER_BYTES
from latefleet.api.shard_results import Contents
from latefleet.api.specs import FieldSelection, SearchSpec

_MOST_MATCHES = 512_000
_FETCHED_AT_ONCE = 32
_WITH_VECTORS = FieldSelection(("text",), vectors=True)


def fetch_vectors(session: Session, answer: Answer, call: Call) -> Iterator[Encoded | None]:
    """Each hit with its vectors, fetched a few at a time. None if its shard has been lost."""
    fetch, count = Fetch(session, _WITH_VECTORS, call), len(answer.ids)
    hits = Hits(np.zeros(count, np.int64), answer.shards, answer.ids, np.zeros(count))
    for start in range(0, count, _FETCHED_AT_ONCE):
        some = hits.take(np.arange(start, min(start + _FETCHED_AT_ONCE, count)))
        fits = fetch.measure(some).sum() <= MAX_ANSWER_BYTES
        for chosen in np.split(np.arange(len(some.ids)), 1 if fits else len(some.ids)):
            fetch.read_checked(part := some.take(chosen))
            stored = part.contents
            assert stored is not None
            yield from (_encoded(stored, at) for at in range(len(chosen)))


def _encoded(stored: Contents, at: int) -> Encoded | None:
    if not stored.loaded[at] or stored.spans is None:
        return None
    is_given = bool(stored.spans[at, 0] < 0)
    return Encoded(stored.texts[at].decode(), stored.vectors[at], stored.passages[at], is_given)


def explain(
    view: IndexView,
    query: CheckedQuery,
    spec: SearchSpec,
    vectors: np.ndarray,
    factor: float,
    answer: Answer,
    documents: Iterable[Encoded | None],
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
    for document, passage in zip(documents, answer.passages, strict=True):
        if document is None or not len(document.vectors):
            answer.matches.append([])
            continue
        first, own = best_passage(vectors, document, passage, call)
        answer.matches.append(find_matches(vectors, tokens, own, first, origin, factor, call))
