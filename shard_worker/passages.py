"""Ranks documents by their best passages, on any back end, which knows only rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from latefleet.api.settings import MAX_K, SearchSettings
from shard_worker.cascade import TopDocs
from shard_worker.documents.document_map import DocumentMap
from shard_worker.documents.document_set import DocumentSet

SearchRows = Callable[[Sequence[np.ndarray], SearchSettings, DocumentSet], TopDocs]
ScoreRows = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], TopDocs]

_MAX_ROWS_PER_HIT = 4  # of the first search; more would seldom be needed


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
    answers, unscored = [], []
    for query, found in zip(queries, search(queries, deeper, scoped).split(), strict=True):
        scored, (found, numbers) = found.rows, _distinct(document_map, found)
        while len(numbers) < wanted:  # a few long documents had all the best passages
            more = search([query], deeper, scoped.without(numbers))
            scored = np.append(scored, more.rows)
            found, numbers = _distinct(document_map, found.merged(more, document_map))
        answers.append(found.at(slice(wanted)))
        others = set(document_map.rows_of(numbers[:wanted]).tolist()).difference(scored.tolist())
        unscored.append(np.array(sorted(others), np.int64))
    # The cascade may have missed a better passage of a hit, and a score must not depend on that.
    if not settings.exhaustive and any(map(len, unscored)):
        pairs = zip(answers, score(queries, unscored).split(), strict=True)
        answers = [_distinct(document_map, a.merged(b, document_map))[0] for a, b in pairs]
    return TopDocs.joined(answers)


def best_passages(document_map: DocumentMap, found: TopDocs) -> TopDocs:
    """Keeps the first of each document's rows, for each query."""
    return TopDocs.joined([_distinct(document_map, each)[0] for each in found.split()])


def _distinct(document_map: DocumentMap, found: TopDocs) -> tuple[TopDocs, np.ndarray]:
    """Takes one query's rows. Also returns the documents' numbers."""
    firsts: dict[int, int] = {}
    for at, number in enumerate(document_map.numbers_of(found.rows).tolist()):
        firsts.setdefault(number, at)
    return found.at(list(firsts.values())), np.array(list(firsts), np.int64)
