"""Each worker's training loop, and the saved state from which a killed run resumes it."""

import json
import pickle
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cluster.training.events import Emit, append_event
from cluster.training.examples import Example, Examples
from cluster.training.losses import batch_loss
from cluster.training.process_group import ProcessGroup
from cluster.training.settings import TrainingPlan
from cluster.training.student import Student
from cluster.training.teacher import teacher_scores
from cluster.training.validation import validate
from latefleet.api.errors import InvalidArgument
from latefleet.storage.durable import replacing

VALIDATIONS = 4  # in a run, not counting the one at step 0
_WARMUP_SHARE = 0.1
_MAX_GRADIENT_NORM = 2.0

Log = list[dict[str, float]]  # an entry for each step, from step 0


def work(plan: TrainingPlan, group: ProcessGroup) -> None:
    examples = Examples(plan.folder.path)
    emit: Emit = partial(append_event, plan.folder.events) if group.rank == 0 else lambda **_: None
    targets = teacher_scores(plan, group, examples, emit) if plan.teacher else None
    student = Student(plan.start, group)
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, plan.recipe.learning_rate, fused=True)
    log = load_state(plan.folder.state, student, optimizer)
    network: nn.Module = student
    if group.size > 1:  # a backbone's pooler is never used
        network = nn.parallel.DistributedDataParallel(student, find_unused_parameters=True)

    def record(step: int, **figures: float) -> None:
        if examples.validation and _is_validated(step, plan.steps):
            figures["nDCG@10"] = validate(student, examples, plan.truncate, group)
        log.append({"step": step} | figures)
        emit(**log[-1])

    emit(stage="training", done=max(0, len(log) - 1))
    if not log:
        record(0)
    saved = time.monotonic()
    for step in range(len(log) - 1, plan.steps):
        numbers = examples.batch(step, plan.recipe.batch_size, plan.recipe.seed)
        batch = [examples[number] for number in numbers]
        queries = [student.tokenizer.query(example["query"]) for example in batch]
        documents = [
            student.window(examples.text(row), plan.truncate)
            for example in batch
            for row in example["documents"]
        ]
        scores = network(queries, documents).reshape(len(batch), len(batch), -1)
        wanted = None if targets is None else targets[numbers]
        loss = batch_loss(scores, wanted, _relevant(batch, scores), plan.recipe.temperature)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trained, _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise InvalidArgument(
                f"training diverged at step {step + 1}; lower --learning-rate or raise "
                "--temperature, and pass --overwrite"
            )
        optimizer.param_groups[0]["lr"] = plan.recipe.learning_rate * _schedule(step, plan.steps)
        optimizer.step()
        optimizer.zero_grad()
        record(step + 1, loss=loss.item(), gradient_norm=norm.item())
        if group.rank == 0 and time.monotonic() - saved >= plan.checkpoint_seconds:
            save_state(plan.folder.state, student, optimizer, log)
            saved = time.monotonic()
    if group.rank == 0:
        student.save(plan.folder.trained)
        plan.folder.log.write_text(json.dumps(log))


def _relevant(batch: list[Example], scores: Tensor) -> Tensor:
    documents = np.array([example["documents"] for example in batch])
    judged = np.stack([np.isin(documents, example["relevant"]) for example in batch])
    return torch.from_numpy(judged).to(scores.device)


def _schedule(step: int, steps: int) -> float:
    """The learning rate's multiplier: a linear warm-up to 1, then a linear decay towards 0."""
    warmup = max(1, round(_WARMUP_SHARE * steps))
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))


def _is_validated(step: int, steps: int) -> bool:
    return step == steps or step % -(-steps // VALIDATIONS) == 0


def save_state(path: Path, student: nn.Module, optimizer: torch.optim.Optimizer, log: Log) -> None:
    state = {"student": student.state_dict(), "optimizer": optimizer.state_dict(), "log": log}
    with replacing(path) as file:
        torch.save(state, file)


def load_state(path: Path, student: nn.Module, optimizer: torch.optim.Optimizer) -> Log:
    if not path.exists():
        return []
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InvalidArgument(f"{path} is damaged; delete it to train from step 0") from error
    student.load_state_dict(state["student"])
    optimizer.load_state_dict(state["optimizer"])
    return state["log"]
