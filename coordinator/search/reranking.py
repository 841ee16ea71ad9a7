"""Scores a rerank's candidates: stored documents on their shards, and texts here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from coordinator.diagnostics.explain import fetch_vectors
from coordinator.diagnostics.matches import best_matches, matches_size
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import Round, Winner, merge, merged_warnings
from coordinator.search.shards import Shards, nonempty
from coordinator.search.traces import Stopwatch
from coordinator.search.view import IndexView
from latefleet.api.results import Document, RetrievalTrace
from latefleet.api.specs import NO_FIELDS, FieldSelection, SearchSpec, check_answer


@dataclass(slots=True)
class Ranked:
    winners: list[Winner]
    documents: Mapping[str, Document]  # with the fields that were asked for
    with_vectors: Iterable[Document | None]  # for each winner, made only as `explain` reads them
    answers: list[Round] = field(default_factory=list)
    own_work: RetrievalTrace = field(default_factory=RetrievalTrace)  # what the coordinator scored
    unknown_ids: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def rank_stored(
    shards: Shards,
    query: np.ndarray,
    given: list[str],
    spec: SearchSpec,
    call: Call,
    watch: Stopwatch,
) -> Ranked:
    """An id that the filter excludes is reported as unknown, so that it gives nothing away."""
    ids, k, filter_ = list(dict.fromkeys(given)), spec.settings.k, spec.scope.filter
    session, fields = shards.session(call), FieldSelection(spec.fields)
    finalists = {n: [(query, ids)] for n in nonempty(shards)}
    replies = session.rescore(finalists, filter_, fields if k >= len(ids) else NO_FIELDS)
    watch.lap("fan_out")
    answers = {shard: result for shard, [result] in replies.items()}
    winners = merge([answers], k)
    scored = {id_ for result in answers.values() for id_ in result.ids}
    watch.lap("merge")
    fetch = Fetch(session, fields, call)
    fetch.add(answers.values())
    documents = fetch.read_checked(winners, spec.explain * matches_size(len(winners), len(query)))
    watch.lap("fetch")
    return Ranked(
        winners,
        documents,
        fetch_vectors(session, winners, call),
        [answers],
        unknown_ids=[id_ for id_ in ids if id_ not in scored],
        warnings=merged_warnings(filter_, answers.values()) if filter_ else [],
    )


def rank_texts(
    view: IndexView,
    query: np.ndarray,
    texts: list[str],
    spec: SearchSpec,
    call: Call,
    watch: Stopwatch,
) -> Ranked:
    """A text's id is its position. Its vectors are scored as encoded, with no compression."""
    truncate = view.index.manifest.build.get("truncate")
    work, scores = RetrievalTrace(rescored_docs=len(texts)), [0.0] * len(texts)
    kept: list[list[np.ndarray]] = [[] for _ in texts]
    maxima, last = np.zeros(0), None
    for at, vectors in view.encoding.encode_documents(texts, truncate, call):
        best, _ = best_matches(query, vectors, call)
        maxima, last = np.maximum(maxima, best) if at == last else best, at
        scores[at] = float(maxima.sum())
        work.vectors_rescored += len(vectors)
        if spec.explain:
            check_answer(work.vectors_rescored * vectors[0].nbytes)
            kept[at].append(vectors)
    watch.lap("encode_documents")
    order = sorted(range(len(texts)), key=lambda at: -scores[at])[: spec.settings.k]
    has_text = spec.fields is None or "text" in spec.fields
    return Ranked(
        [(str(at), scores[at], 0) for at in order],
        {str(at): Document(str(at), texts[at] if has_text else "") for at in order},
        (Document(str(at), texts[at], {}, np.concatenate([query[:0], *kept[at]])) for at in order),
        own_work=work,
    )
