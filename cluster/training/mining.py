"""Finds hard negatives: documents that rank high for a query but are not judged relevant."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cluster.quality.evaluation import is_own
from cluster.runtime.progress import Progress
from cluster.training.examples import DOCUMENTS, TRAINING, VALIDATION, Example, write_table
from cluster.training.judgments import Judgments
from cluster.training.settings import Recipe
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument

VALIDATION_CANDIDATES = 10
_DEPTH_PER_NEGATIVE = 4  # negatives are drawn from this many times as many hits


def mine(
    index: str, judgments: Judgments, recipe: Recipe, folder: Path, progress: Progress
) -> None:
    """Writes the files that `Examples` reads."""
    depths = dict.fromkeys(judgments.validation, VALIDATION_CANDIDATES)
    depths |= {query: _DEPTH_PER_NEGATIVE * recipe.negatives for query, _ in judgments.training}
    searcher = Searcher.open(index)
    hard: dict[str, list[str]] = {}
    with progress.stage("Mining negatives", "queries", len(depths)) as advance:
        for query, depth in depths.items():
            hard[query] = _search(searcher, judgments, query, depth)
            advance()

    rng = np.random.default_rng([recipe.seed, 1])
    training = []
    for query, relevant in judgments.training:
        if len(hard[query]) < recipe.negatives:
            raise InvalidArgument(
                f"query {query!r} has only {len(hard[query])} documents that are not relevant to "
                f"it, and --negatives is {recipe.negatives}; lower that, or give a larger corpus"
            )
        drawn = rng.choice(len(hard[query]), recipe.negatives, replace=False)
        training.append((query, [relevant, *(hard[query][n] for n in drawn)]))
    validation = [(each, [*judgments.relevant[each], *hard[each]]) for each in judgments.validation]

    wanted = {name for _, documents in training + validation for name in documents}
    rows = _write_documents(folder / DOCUMENTS, judgments, wanted)
    if unknown := wanted - rows.keys():
        raise InvalidArgument(
            f"the index {index} holds documents that the corpus lacks, such as {min(unknown)!r}; "
            "give --negatives-index an index of this corpus, or a new folder"
        )

    def example(query: str, documents: list[str]) -> Example:
        grades = {rows[name]: n for name, n in judgments.relevant[query].items() if name in rows}
        return {
            "query": judgments.texts[query],
            "documents": [rows[name] for name in documents],
            "relevant": list(grades),
            "grades": list(grades.values()),
            "own": rows.get(query) if is_own(query, query, judgments.relevant[query]) else None,
        }

    write_table(folder / VALIDATION, (example(*each) for each in validation))
    write_table(folder / TRAINING, (example(*each) for each in training))


def _search(searcher: Searcher, judgments: Judgments, query: str, depth: int) -> list[str]:
    relevant = judgments.relevant[query]
    try:
        hits = searcher.search(judgments.texts[query], depth + len(relevant) + 1).hits
    except InvalidArgument as error:
        raise InvalidArgument(f"query {query!r}: {error}") from None
    hits = [hit for hit in hits if not is_own(query, hit.id, relevant)]
    copies = {hit.text for hit in hits if hit.id in relevant and hit.text}
    return [hit.id for hit in hits if hit.id not in relevant and hit.text not in copies][:depth]


def _write_documents(path: Path, judgments: Judgments, wanted: set[str]) -> dict[str, int]:
    """Returns the row of each id."""
    rows: dict[str, int] = {}

    def texts() -> Iterator[dict[str, str]]:
        for row in judgments.corpus.rows():
            if row.document.id in wanted:
                rows[row.document.id] = len(rows)
                yield {"text": row.document.text}

    write_table(path, texts())
    return rows
