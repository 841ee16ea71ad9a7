"""The cross-encoder whose scores the student learns to match."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cluster.training.events import Emit
from cluster.training.examples import Examples
from cluster.training.process_group import ProcessGroup
from cluster.training.settings import TrainingPlan
from latefleet.api.errors import InvalidArgument
from latefleet.encoder.backbones.pretrained import load_pretrained, load_tokenizer
from latefleet.encoder.files import ModelFiles
from latefleet.storage.durable import replacing

_AUTO_CLASS = "AutoModelForSequenceClassification"
_PAIRS_PER_PASS = {"cpu": 4, "cuda": 64}
_EXAMPLES_PER_ROUND = 32  # for each worker


def teacher_scores(
    plan: TrainingPlan, group: ProcessGroup, examples: Examples, emit: Emit
) -> Tensor:
    """[examples, 1 + negatives]. Scores are saved periodically, so that a run can resume."""
    assert plan.teacher
    ways, path = 1 + plan.recipe.negatives, plan.folder.teacher_scores
    earlier = np.load(path) if path.exists() else np.empty((0, ways), np.float32)
    rounds, done = [torch.from_numpy(earlier).to(group.device)], len(earlier)
    if done == len(examples):
        return rounds[0]
    teacher = Teacher(ModelFiles.find(plan.teacher), group)
    emit(stage="scoring", done=done)
    saved = time.monotonic()
    while done < len(examples):
        numbers = range(done, min(len(examples), done + _EXAMPLES_PER_ROUND * group.size))
        local = [examples[number] for number in numbers[group.local_slice(len(numbers))]]
        pairs = [(each["query"], examples.text(row)) for each in local for row in each["documents"]]
        scores = teacher.score(pairs, plan.truncate).view(-1, ways)
        rounds.append(group.all_gather(scores, len(numbers)))
        done = numbers.stop
        is_due = done == len(examples) or time.monotonic() - saved >= plan.checkpoint_seconds
        if group.rank == 0 and is_due:
            with replacing(path) as file:
                np.save(file, torch.cat(rounds).numpy(force=True))
            saved = time.monotonic()
        emit(scored=len(numbers))
    return torch.cat(rounds)


class Teacher:
    def __init__(self, files: ModelFiles, group: ProcessGroup) -> None:
        architectures = str(files.config.get("architectures"))
        if "ForSequenceClassification" not in architectures:
            raise InvalidArgument(
                f"--teacher must be a cross-encoder, but {files.name!r} is {architectures}; use "
                "one such as cross-encoder/ms-marco-MiniLM-L6-v2"
            )
        self._files, self._group = files, group
        self._tokenizer = load_tokenizer(files)
        self._model = load_pretrained(files, files.has_code(_AUTO_CLASS), _AUTO_CLASS)
        if (labels := self._model.config.num_labels) != 1:
            raise InvalidArgument(
                f"--teacher must give a pair one score, but {files.name!r} gives {labels}; use a "
                "cross-encoder that was trained to rank"
            )
        self._model.to(group.device)

    @torch.no_grad()
    def score(self, pairs: Sequence[tuple[str, str]], truncate: int) -> Tensor:
        """A logit for each pair. Documents are truncated to the length the student reads."""
        encoded = [self._encode(query, document, truncate) for query, document in pairs]
        order = np.argsort([len(pair["input_ids"]) for pair in encoded])
        count = _PAIRS_PER_PASS[self._group.device.type]
        scores = torch.empty(len(pairs), device=self._group.device)
        for start in range(0, len(order), count):
            members = order[start : start + count]
            batch = self._tokenizer.pad([encoded[n] for n in members], return_tensors="pt")
            with self._group.autocast():
                scores[members] = self._model(**batch.to(self._group.device)).logits[:, 0].float()
        return scores

    def _encode(self, query: str, document: str, truncate: int) -> Any:
        encode = partial(self._tokenizer, truncation=True, split_special_tokens=True)
        limit = self._files.max_tokens()
        query_tokens = len(encode(query, max_length=limit)["input_ids"])
        return encode(query, document or " ", max_length=min(query_tokens + truncate, limit))
