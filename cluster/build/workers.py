"""Runs a queue of plain functions on Ray actors."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.build.stages import Task
from latefleet.errors import LatefleetError, Unavailable

RETRIES = 3
# Parallelism comes from running many units at once, not from inside a library call.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@dataclass(frozen=True, slots=True)
class Crew:
    processes: int
    threads: int  # in each process, and the CPUs it reserves
    memory: int  # bytes reserved by each process
    training_threads: int
    gpus: float = 0.0  # reserved by each process


class BuildWorker:
    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class RayWorkers:
    """Actors that Ray restarts when they die. One that is not yet placed is given no task."""

    def __init__(self, crew: Crew, on_waiting: Callable[[str], None]) -> None:
        self.device = "cuda" if crew.gpus else "cpu"
        self.training_threads = crew.training_threads
        self._crew = crew
        self._on_waiting = on_waiting
        remote = ray.remote(BuildWorker).options(
            num_cpus=crew.threads,
            num_gpus=crew.gpus,
            memory=crew.memory,
            max_concurrency=crew.threads,
            max_restarts=RETRIES,
            max_task_retries=RETRIES,
            runtime_env={"env_vars": _ONE_THREAD},
        )
        self._actors: list[Any] = [remote.remote() for _ in range(crew.processes)]
        self._starting = {actor.run.remote(bool): actor for actor in self._actors}
        self._idle: list[Any] = []  # an actor once for each of its free threads

    def run(self, queue: deque[Task]) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result as it ends. The caller may add to `queue` meanwhile."""
        running: dict[Any, tuple[Any, Task]] = {}
        while queue or running:
            while queue and self._idle:
                actor, task = self._idle.pop(), queue.popleft()
                running[actor.run.remote(task.step, *task.arguments)] = actor, task
            ended, _ = ray.wait([*running, *self._starting], timeout=15)
            if not ended and not running:
                gpus = f", {self._crew.gpus:g} GPU" if self._crew.gpus else ""
                self._on_waiting(
                    f"waiting for Ray to place a worker with {self._crew.threads} CPU{gpus} and "
                    f"{self._crew.memory / 1e9:.1f} GB of memory"
                )
            for reference in ended:
                result = result_of(reference)
                if reference in self._starting:
                    self._idle += [self._starting.pop(reference)] * self._crew.threads
                    continue
                actor, task = running.pop(reference)
                self._idle.append(actor)
                yield task, result

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def result_of(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, LatefleetError | OSError):
            raise error.cause from None
        raise
    except RayError as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(
            f"a build worker died and Ray could not bring it back ({cause}); check the machine's "
            "memory, then run the same command again to resume"
        ) from error
