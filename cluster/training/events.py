"""Progress events: the first worker appends them to a file, and the driver shows them."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from cluster.runtime.progress import Progress
from cluster.training.settings import TrainingPlan

_POLL_SECONDS = 0.1
_LOSS_LINES = 20  # about how often a run prints its loss

Emit = Callable[..., None]  # appends an event on the worker of rank 0, and does nothing on others


def append_event(path: Path, **event: Any) -> None:
    """Uses a file, because `ray.train.report` blocks until Ray Train's next poll."""
    with path.open("a") as file:
        file.write(json.dumps(event) + "\n")


def _read_events(path: Path, ended: threading.Event) -> Iterator[dict[str, Any]]:
    """Yields each event as it is appended, until the workers have ended."""
    offset, last = 0, False
    while not last:
        last = ended.wait(_POLL_SECONDS)
        with path.open("rb") as file:  # reopened, or a network file system may hide new lines
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        offset += sum(map(len, lines))
        yield from map(json.loads, lines)


@contextmanager
def showing_progress(plan: TrainingPlan, examples: int, progress: Progress) -> Iterator[None]:
    plan.folder.events.write_bytes(b"")
    ended = threading.Event()
    thread = threading.Thread(target=_show, args=(plan, examples, progress, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _show(plan: TrainingPlan, examples: int, progress: Progress, ended: threading.Event) -> None:
    stages = {
        "scoring": ("Scoring with the teacher", "examples", examples),
        "training": ("Training", "steps", plan.steps),
    }
    losses = []
    with ExitStack() as current:
        advance = current.enter_context(progress.stage("Starting the workers"))
        for event in _read_events(plan.folder.events, ended):
            if "stage" in event:
                current.close()
                stage = progress.stage(*stages[event["stage"]], done=event["done"])
                advance = current.enter_context(stage)
            elif "scored" in event:
                advance(event["scored"])
            elif "loss" in event:
                advance()
                losses.append(event["loss"])
            figures = []
            if losses and ("nDCG@10" in event or len(losses) * _LOSS_LINES >= plan.steps):
                figures.append(f"loss {fmean(losses):.3f}")
                losses.clear()
            if "nDCG@10" in event:
                figures.append(f"validation nDCG@10 {event['nDCG@10']:.3f}")
            if figures:
                progress.note(f"Step {event['step']:,}: {', '.join(figures)}")
