import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from cluster.training.judgments import TrainingData
from cluster.training.settings import Recipe, Resources
from latefleet.api.results import Document
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.writer import write_index
from tests.support.tiny_model import WORDS, write_tiny_encoder, write_tiny_model

RECIPE = Recipe(steps=40, batch_size=3, negatives=2, learning_rate=2e-3, validation_queries=5)


def in_this_process(plan, resources):
    import torch

    from cluster.training.loop import work
    from cluster.training.process_group import ProcessGroup

    torch.set_num_threads(1)  # on a tiny model, threads only wait for one another
    work(plan, ProcessGroup())


@dataclass(frozen=True)
class Task:
    """Synthetic: a query is three words of its document."""

    base: Path
    teacher: Path
    data: TrainingData
    recipe: Recipe = RECIPE

    def train(self, out, run_workers=in_this_process, overwrite=False, **recipe):
        from cluster.training.driver import train_model

        return train_model(
            str(self.base),
            out,
            self.data,
            teacher=self.teacher and str(self.teacher),
            recipe=replace(self.recipe, **recipe),
            resources=Resources(device="cpu", checkpoint_seconds=0),
            overwrite=overwrite,
            run_workers=run_workers,
        )


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS.split(), rng.integers(4, 12))) + "." for _ in range(40)]
    queries = [" ".join(rng.choice(text.split(), 3)) for text in texts[:25]]
    for name, prefix, rows in [("corpus", "d", texts), ("queries", "q", queries)]:
        lines = (json.dumps({"id": f"{prefix}{n}", "text": text}) for n, text in enumerate(rows))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    judged = [f"q{n} 0 d{n} 1" for n in range(25)] + [f"q{n} 0 d{n + 1} 2" for n in range(8)]
    (folder / "qrels.txt").write_text("\n".join(judged))
    spec = resolve(write_tiny_model(folder / "miner"))
    documents = [Document(f"d{n}", text) for n, text in enumerate(texts)]
    vectors = Encoder(spec).encode_documents(texts)
    write_index(folder / "index", documents, vectors, encoder=spec.to_json())
    files = folder / "queries.jsonl", folder / "qrels.txt", folder / "index"
    base = write_tiny_encoder(folder / "base")
    teacher = write_tiny_encoder(folder / "teacher", labels=1)
    return Task(base, teacher, TrainingData([folder / "corpus.jsonl"], *files))


@pytest.fixture(scope="session")
def trained(task, tmp_path_factory):
    """By one worker, uninterrupted."""
    return Path(task.train(tmp_path_factory.mktemp("trained")).model)
