"""Ranks documents by their best passages, on any back end, which knows only rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil

import numpy as np

from latefleet.api.settings import MAX_K, SearchSettings
from shard_worker.cascade import TopDocs
from shard_worker.documents.document_map import DocumentMap
from shard_worker.documents.document_set import DocumentSet
from shard_worker.documents.locations import START_ROW

SearchRows = Callable[[Sequence[np.ndarray], SearchSettings, DocumentSet], TopDocs]
ScoreRows = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], TopDocs]

_MAX_ROWS_PER_HIT = 4  # of the first search; more would seldom be needed
_MORE_ROWS = 3  # times as many, in the second


def row_settings(settings: SearchSettings, scoped: DocumentSet) -> SearchSettings:
    """Asks for as many rows as k documents usually take up."""
    rows_per_hit = min(max(1, scoped.rows / max(1, scoped.documents)), _MAX_ROWS_PER_HIT)
    return replace(settings, k=min(ceil(settings.k * rows_per_hit), MAX_K))


def search_documents(
    search: SearchRows,
    score: ScoreRows,
    queries: Sequence[np.ndarray],
    settings: SearchSettings,
    scoped: DocumentSet,
) -> TopDocs:
    """Each query's best k documents, each as its best row."""
    document_map, wanted = scoped.document_map, min(settings.k, scoped.documents)
    deeper = row_settings(settings, scoped)
    scored = search(queries, deeper, scoped)
    best = best_passages(document_map, scored)
    if len(short := (best.counts < wanted).nonzero()[0]):  # a few documents had the best passages
        deeper = replace(deeper, k=min(_MORE_ROWS * deeper.k, MAX_K))
        again = _search_deeper(
            search, [queries[at] for at in short.tolist()], deeper, scoped, wanted
        )
        scored = scored.replaced(short, again)
        best = best_passages(document_map, scored)
    best = best.first(wanted)
    # The cascade may have missed a better passage of a hit, and a score must not depend on that.
    if settings.exhaustive or not (others := _other_rows(document_map, best, scored)):
        return best
    return best_passages(document_map, best.merged(score(queries, others), document_map))


def best_passages(document_map: DocumentMap, found: TopDocs) -> TopDocs:
    """Keeps the first of each document's rows, for each query."""
    pairs = found.owners * document_map.documents + document_map.numbers_of(found.rows)
    is_first = np.zeros(len(pairs), bool)
    is_first[np.unique(pairs, return_index=True)[1]] = True
    return found.where(is_first)


def _search_deeper(
    search: SearchRows,
    queries: Sequence[np.ndarray],
    settings: SearchSettings,
    scoped: DocumentSet,
    wanted: int,
) -> TopDocs:
    """Rows of at least `wanted` documents for each query."""
    document_map, found = scoped.document_map, search(queries, settings, scoped)
    # A document may have more passages than any depth, so the last resort is to exclude it.
    if not len(short := (best_passages(document_map, found).counts < wanted).nonzero()[0]):
        return found
    answers = found.split()
    for at in short.tolist():
        while len(numbers := np.unique(document_map.numbers_of(answers[at].rows))) < wanted:
            more = search([queries[at]], settings, scoped.without(numbers))
            answers[at] = answers[at].merged(more, document_map)
    return TopDocs.joined(answers)


def _other_rows(document_map: DocumentMap, best: TopDocs, scored: TopDocs) -> list[np.ndarray]:
    """For each query, the rows of its hits that are not yet scored. Empty if no query has any."""
    starts, stops = document_map.locations.locate(best.rows)[START_ROW:]
    counts, size = stops - starts, document_map.rows
    # A query and a row, as one number.
    pairs = (best.owners * size + stops - counts.cumsum()).repeat(counts) + np.arange(counts.sum())
    known = np.sort(scored.owners * size + scored.rows)
    pairs = pairs[known.take(known.searchsorted(pairs), mode="clip") != pairs]
    if not len(pairs):
        return []
    owners, rows = np.divmod(pairs, size)
    bounds = owners.searchsorted(np.arange(len(best.offsets))).tolist()
    return [rows[start:stop] for start, stop in pairwise(bounds)]
