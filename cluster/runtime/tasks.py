"""What a build asks of its workers, whoever they are."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Task:
    step: Callable[..., Any]
    arguments: tuple[Any, ...]


class Queue:
    """Tasks are made only as workers take them, so a long stage holds few."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._later = iter(tasks)
        self._first: deque[Task] = deque()

    def push(self, task: Task) -> None:
        """Ahead of those not yet made."""
        self._first.append(task)

    def pop(self) -> Task | None:
        return self._first.popleft() if self._first else next(self._later, None)


class Workers(Protocol):
    device: str  # as torch names it
    training_threads: int

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result as it ends. The caller may push meanwhile."""


# Starts the workers at the first call, given the most that there is work for.
GetWorkers = Callable[[int], Workers]


def call(workers: Workers, step: Callable[..., Any], *arguments: Any) -> Any:
    [(_, result)] = workers.run(Queue([Task(step, arguments)]))
    return result
