"""A run's input, checked: the corpus, and the judged queries split for training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from cluster.build.scan.corpus import Corpus
from cluster.build.scan.summary import scan_in_process
from cluster.quality import evaluation
from cluster.runtime.progress import Progress
from cluster.training.settings import Recipe
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.queries import read_qrels, read_queries
from latefleet.encoder.tokenization import Tokenizer
from latefleet.storage.checksums import json_digest

_DEFAULT_VALIDATION_QUERIES = 200  # or a tenth of all, if that is fewer


@dataclass(frozen=True, slots=True)
class TrainingData:
    corpus: Sequence[Path]
    queries: Path
    qrels: Path
    negatives_index: str | Path | None = None


@dataclass(frozen=True, slots=True)
class Judgments:
    corpus: Corpus
    texts: dict[str, str]  # of queries
    relevant: dict[str, dict[str, int]]  # query to document to a grade above 0
    training: list[tuple[str, str]]  # a query and one of its relevant documents
    validation: list[str]
    digests: dict[str, str]

    @classmethod
    def read(cls, data: TrainingData, recipe: Recipe, progress: Progress) -> Self:
        texts, qrels = read_queries(data.queries), read_qrels(data.qrels)
        judged = evaluation.judged_queries(texts, qrels)
        corpus = Corpus(data.corpus)
        if corpus.folders:
            raise InvalidArgument(f"{corpus.folders[0].path} holds vectors; training needs text")
        with progress.stage("Checking the corpus", "documents") as advance:
            summary = scan_in_process(corpus, advance)
        named = {document for grades in qrels.values() for document in grades}
        present = {row.document.id for row in corpus.rows() if row.document.id in named}
        if not present:
            raise InvalidArgument(
                f"no judged document is in the corpus: judged ids look like {min(named)!r}, and "
                f"the corpus's like {next(corpus.rows()).document.id!r}; check that they belong "
                "together"
            )
        if missing := len(qrels) - len(judged):
            progress.note(f"{missing:,} judged queries are not in --queries, and are left out")
        if missing := len(named - present):
            progress.note(f"{missing:,} judged documents are not in --corpus, and are left out")
        relevant = {}
        for query in sorted(judged):
            grades = sorted(qrels[query].items())
            if found := {name: grade for name, grade in grades if grade > 0 and name in present}:
                relevant[query] = found
        if not relevant:
            raise InvalidArgument(f"{data.qrels} gives no document of the corpus a score above 0")
        texts = {query: texts[query] for query in relevant}
        digests = {
            "--corpus": json_digest([each for _, each in summary.inputs], 12),
            "--queries": json_digest(texts, 12),
            "--qrels": json_digest(relevant, 12),
        }
        return cls(corpus, texts, relevant, *_split(texts, relevant, recipe), digests)

    def check_queries(self, tokenizer: Tokenizer) -> None:
        for name, text in self.texts.items():
            try:
                tokenizer.query(text)
            except InvalidArgument as error:
                raise InvalidArgument(f"query {name!r}: {error}") from None


def _split(
    texts: dict[str, str], relevant: dict[str, dict[str, int]], recipe: Recipe
) -> tuple[list[tuple[str, str]], list[str]]:
    held_out = recipe.validation_queries
    if held_out is None:
        held_out = min(_DEFAULT_VALIDATION_QUERIES, len(relevant) // 10)
    rng = np.random.default_rng(recipe.seed)
    names = list(relevant)
    queries = [names[n] for n in rng.permutation(len(names))]
    # Data that was made from pairs often repeats a query under another id.
    wording = {query: " ".join(text.casefold().split()) for query, text in texts.items()}
    unseen = {wording[query] for query in queries[:held_out]}
    training = [query for query in queries if wording[query] not in unseen]
    if not training:
        raise InvalidArgument(
            f"--validation-queries {held_out} leaves none of the {len(relevant):,} judged "
            "queries to train on; lower it"
        )
    pairs = [(query, document) for query in training for document in relevant[query]]
    # Examples that a short run would never reach are not worth mining or scoring.
    wanted = recipe.steps * recipe.batch_size if recipe.steps else len(pairs)
    return [pairs[n] for n in rng.permutation(len(pairs))[:wanted]], queries[:held_out]
