"""A corpus that holds the queries too, under the same ids."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from cluster.runtime.progress import Progress
from cluster.training.examples import Examples
from cluster.training.judgments import Judgments, TrainingData
from cluster.training.mining import mine
from cluster.training.process_group import ProcessGroup
from cluster.training.validation import validate

pytestmark = pytest.mark.training


class Literal:
    """A student that scores the query's own text highest, and then the relevant one."""

    def __init__(self, relevant):
        self.tokenizer, self.relevant = self, relevant

    def query(self, text):
        return text

    def window(self, text, truncate):
        return text

    def __call__(self, queries, documents):
        import torch

        rows = [[2.0 * (d == q) + (d == self.relevant[q]) for d in documents] for q in queries]
        return torch.tensor(rows)


def test_a_querys_own_document_is_neither_a_negative_nor_a_miss(task, tmp_path):
    [corpus] = task.data.corpus
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    (tmp_path / "qrels").write_text("".join(f"d{n} 0 d{n + 1} 1\n" for n in range(39)))
    recipe = replace(task.recipe, validation_queries=20, negatives=8)
    judgments = Judgments.read(
        TrainingData([corpus], corpus, tmp_path / "qrels"), recipe, Progress()
    )
    mine(str(task.data.negatives_index), judgments, recipe, tmp_path, Progress())
    examples = Examples(tmp_path)
    student = Literal(dict(pairwise(texts)))
    assert validate(student, examples, 300, ProcessGroup()) == 1
    for example in (examples[n] for n in range(len(examples))):
        assert example["query"] not in map(examples.text, example["documents"])
