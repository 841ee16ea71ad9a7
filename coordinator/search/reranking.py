"""Scores a rerank's candidates: stored documents on their shards, and texts here."""

from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from coordinator.diagnostics.matches import Encoded, best_matches, matches_size
from coordinator.search.answer import Answer, answers_of
from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import Hits, Reply, merged_warnings, rank
from coordinator.search.shards import Shards, nonempty
from coordinator.search.traces import Stopwatch
from coordinator.search.view import IndexView
from latefleet.api.results import Passage
from latefleet.api.specs import NO_FIELDS, FieldSelection, SearchSpec, check_answer
from latefleet.api.traces import COLUMN, empty_traces

if TYPE_CHECKING:
    from latefleet.encoder.tokenization import Window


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
) -> tuple[Answer, Callable[[str], Encoded]]:
    """A text's id is its position. Its vectors are scored as encoded, with no compression.

    Also returns a function that gives an id's vectors, which are kept only for `explain`.
    """
    truncate, tables = view.index.manifest.build.get("truncate"), list[np.ndarray]()

    def windows() -> "Iterator[tuple[int, Window]]":
        for at, text in enumerate(texts):
            split = view.encoding.tokenizer.split(text, truncate)
            tables.append(split.passages)
            yield from ((at, window) for window in split.windows if window.kept.any())

    count, scores, best = 0, [0.0] * len(texts), [0] * len(texts)
    kept: list[list[np.ndarray]] = [[] for _ in texts]
    for at, encoded in groupby(view.encoding.encode_windows(windows(), call), itemgetter(0)):
        by_passage, maxima = [], np.full(len(query), -np.inf, np.float32)
        for _, vectors in encoded:
            own, _ = best_matches(query, vectors, call)
            by_passage.append(float(own.sum()))
            maxima, count = np.maximum(maxima, own), count + len(vectors)
            if spec.explain:
                check_answer(count * vectors[0].nbytes)
                kept[at].append(vectors)
        if not len(tables[at]):  # all of the windows are one passage
            by_passage = [float(maxima.sum())]
        scores[at], best[at] = max(by_passage), int(np.argmax(by_passage))
    watch.lap("encode_documents")
    order = sorted(range(len(texts)), key=lambda at: -scores[at])[: spec.settings.k]
    watch.row[[COLUMN["rescored_docs"], COLUMN["vectors_rescored"]]] = len(texts), count
    fields = FieldSelection(spec.fields)

    def passage(at: int) -> Passage:
        start, end = tables[at][best[at], 1:].tolist() if len(tables[at]) else (0, len(texts[at]))
        return Passage(texts[at][start:end], start, end)

    def with_vectors(id_: str) -> Encoded:
        return Encoded(texts[at := int(id_)], np.concatenate([query[:0], *kept[at]]), tables[at])

    answer = Answer(
        [str(at) for at in order],
        [scores[at] for at in order],
        [texts[at].encode() if fields.has("text") else b"" for at in order],
        [b""] * len(order),
        np.zeros(len(order), np.int64),
        empty_traces(0, 0),
        [passage(at) if fields.has_passage else None for at in order],
        view.generation,
    )
    return answer, with_vectors
