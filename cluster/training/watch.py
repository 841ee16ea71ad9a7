"""Shows the workers' progress while they run."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

from cluster.runtime.progress import Progress
from cluster.training.job import TrainingPlan, _read_events

_LOSS_LINES = 20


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
