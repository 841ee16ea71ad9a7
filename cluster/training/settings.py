"""A training run's settings: those that the user chooses, and the plan made from them."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from latefleet.api.errors import InvalidArgument

if TYPE_CHECKING:  # the command line imports this module, and must start quickly
    from cluster.training.runfolder import RunFolder
    from latefleet.encoder.spec import EncoderSpec

MAX_VALIDATION_QUERIES = 500
_LIMITS = {
    "steps": (0, 10**8),
    "batch_size": (1, 4096),
    "negatives": (1, 255),
    "truncate": (4, 2**20),
    "dim": (8, 1024),
    "validation_queries": (0, MAX_VALIDATION_QUERIES),
    "seed": (0, 2**32 - 1),
    "workers": (1, 4096),
    "checkpoint_seconds": (0, 86_400),
}


@dataclass(frozen=True, slots=True)
class Recipe:
    """The hyperparameters. With the models and the data, they determine the trained weights."""

    steps: int | None = None  # by default, one pass over the examples
    batch_size: int = 8  # examples in a step, over all workers
    negatives: int = 3  # in an example
    learning_rate: float = 3e-5
    temperature: float = 1.0
    truncate: int | None = None
    dim: int | None = None
    validation_queries: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _check_limits(self)
        for name in ("learning_rate", "temperature"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InvalidArgument(f"{flag(name)} must be above 0 and finite, not {value}")


@dataclass(frozen=True, slots=True)
class Resources:
    """Where a run computes. These may change when it resumes."""

    workers: int | None = None
    device: str = "auto"
    precision: str = "auto"
    ray_address: str | None = None
    checkpoint_seconds: float = 60.0

    def __post_init__(self) -> None:
        _check_limits(self)


@dataclass(frozen=True, slots=True)
class TrainingPlan:
    """Everything that the driver tells its workers."""

    folder: "RunFolder"
    start: "EncoderSpec"
    teacher: str | None  # by name, since each node has a cache of its own
    recipe: Recipe
    steps: int
    truncate: int
    checkpoint_seconds: float


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_limits(settings: Any) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.name in _LIMITS and value is not None:
            least, most = _LIMITS[field.name]
            if not least <= value <= most:
                raise InvalidArgument(
                    f"{flag(field.name)} must be from {least} to {most:,}, not {value}"
                )
