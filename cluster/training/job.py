"""What the workers of a run are told, and what they tell back."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

from cluster.training.runfolder import RunFolder
from cluster.training.settings import Recipe
from latefleet.encoder.spec import EncoderSpec

_POLL_SECONDS = 0.1

Emit = Callable[..., None]  # announces an event, if this worker is the first


@dataclass(frozen=True, slots=True)
class TrainingPlan:
    folder: RunFolder
    start: EncoderSpec
    teacher: str | None  # by name, since each node has a cache of its own
    recipe: Recipe
    steps: int
    truncate: int
    checkpoint_seconds: float


def append_event(path: Path, **event: Any) -> None:
    """A file, because `ray.train.report` holds a worker until the controller's next poll."""
    with path.open("a") as file:
        file.write(json.dumps(event) + "\n")


def _read_events(path: Path, ended: Event) -> Iterator[dict[str, Any]]:
    """Each event as it is announced, until the workers have ended."""
    offset, last = 0, False
    while not last:
        last = ended.wait(_POLL_SECONDS)
        with path.open("rb") as file:  # opened anew, or a network file system may show nothing
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        offset += sum(map(len, lines))
        yield from map(json.loads, lines)
