"""Scores a rerank's candidates: stored documents on their shards, and texts here."""

from collections.abc import Iterator

import numpy as np

from coordinator.diagnostics.matches import best_matches, matches_size
from coordinator.search.answer import Answer, answers_of
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import Hits, Reply, merged_warnings, rank
from coordinator.search.shards import Shards, nonempty
from coordinator.search.traces import Stopwatch
from coordinator.search.view import IndexView
from latefleet.api.results import Document
from latefleet.api.specs import NO_FIELDS, FieldSelection, SearchSpec, check_answer
from latefleet.api.traces import COLUMN, empty_traces


def rank_stored(
    view: IndexView,
    shards: Shards,
    query: np.ndarray,
    given: list[str],
    spec: SearchSpec,
    call: Call,
    watch: Stopwatch,
) -> Answer:
    """An id that the filter excludes is reported as unknown, so that it gives nothing away."""
    ids, k, filter_ = list(dict.fromkeys(given)), spec.settings.k, spec.scope.filter
    session, fields = shards.session(call), FieldSelection(spec.fields)
    finalists = {n: [(query, ids)] for n in nonempty(shards)}
    results = session.rescore(finalists, filter_, fields if k >= len(ids) else NO_FIELDS)
    watch.lap("fan_out")
    replies = [Reply(shard, np.arange(1), own) for shard, own in results.items()]
    hits, rounds = Hits.of(replies), empty_traces(1, 1, len(shards.sizes))
    for shard, own in results.items():
        rounds[0, :, shard] = own.traces
    winners, scored = hits.take(rank(hits).best(k)), set(hits.ids)
    watch.lap("merge")
    matches = spec.explain * matches_size(len(winners.ids), len(query))
    Fetch(session, fields, call, [query]).read_checked(winners, matches)
    warnings = merged_warnings(filter_, replies) if filter_ else []
    [answer] = answers_of(winners, fields, rounds, view.generation, warnings=warnings)
    answer.unknown_ids = [id_ for id_ in ids if id_ not in scored]
    watch.lap("fetch")
    return answer


def rank_texts(
    view: IndexView,
    query: np.ndarray,
    texts: list[str],
    spec: SearchSpec,
    call: Call,
    watch: Stopwatch,
) -> tuple[Answer, Iterator[Document | None]]:
    """A text's id is its position. Its vectors are scored as encoded, with no compression.

    Also returns the winners with their vectors, which are joined only if `explain` reads them.
    """
    truncate = view.index.manifest.build.get("truncate")
    count, scores = 0, [0.0] * len(texts)
    kept: list[list[np.ndarray]] = [[] for _ in texts]
    maxima, last = np.zeros(0), None
    for at, vectors in view.encoding.encode_documents(texts, truncate, call):
        best, _ = best_matches(query, vectors, call)
        maxima, last = np.maximum(maxima, best) if at == last else best, at
        scores[at] = float(maxima.sum())
        count += len(vectors)
        if spec.explain:
            check_answer(count * vectors[0].nbytes)
            kept[at].append(vectors)
    watch.lap("encode_documents")
    order = sorted(range(len(texts)), key=lambda at: -scores[at])[: spec.settings.k]
    watch.row[[COLUMN["rescored_docs"], COLUMN["vectors_rescored"]]] = len(texts), count
    has_text = spec.fields is None or "text" in spec.fields
    answer = Answer(
        [str(at) for at in order],
        [scores[at] for at in order],
        [texts[at].encode() if has_text else b"" for at in order],
        [b""] * len(order),
        np.zeros(len(order), np.int64),
        empty_traces(0, 0),
        [None] * len(order),
        view.generation,
    )
    joined = (np.concatenate([query[:0], *kept[at]]) for at in order)
    return answer, (
        Document(str(at), texts[at], {}, own) for at, own in zip(order, joined, strict=True)
    )
