"""Tasks, their queue, and the interface of a worker pool. Nothing here imports Ray."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Task:
    step: Callable[..., Any]
    arguments: tuple[Any, ...]
    on_device: bool = field(default=False, kw_only=True)  # it needs the GPU, if there is one


class Queue:
    """Creates tasks only as workers take them, so a long stage holds few in memory."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._later = iter(tasks)
        self._first: deque[Task] = deque()

    def push(self, task: Task) -> None:
        """Adds a task that runs before those not yet created."""
        self._first.append(task)

    def pop(self) -> Task | None:
        return self._first.popleft() if self._first else next(self._later, None)


class Workers(Protocol):
    device: str  # as torch names it
    training_threads: int  # for a k-means step that runs alone
    encoder_threads: int

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result as it ends. The caller may push meanwhile."""


# Returns the workers, and starts them at its first call. It takes the most that could be busy.
GetWorkers = Callable[[int], Workers]


def call(
    workers: Workers, step: Callable[..., Any], *arguments: Any, on_device: bool = False
) -> Any:
    """Runs one task on a worker, and returns its result."""
    [(_, result)] = workers.run(Queue([Task(step, arguments, on_device=on_device)]))
    return result


def in_order(workers: Workers, tasks: Iterable[Task]) -> Iterator[Any]:
    """Yields the tasks' results in the order of the tasks, holding those that come early."""
    waiting: deque[Task] = deque()
    early: dict[int, Any] = {}

    def noted() -> Iterator[Task]:
        for task in tasks:
            waiting.append(task)
            yield task

    for task, result in workers.run(Queue(noted())):
        early[id(task)] = result
        while waiting and id(waiting[0]) in early:
            yield early.pop(id(waiting.popleft()))
