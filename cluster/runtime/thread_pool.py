"""Runs a queue of plain functions on threads of this process."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from cluster.runtime.tasks import Queue, Task


class ThreadWorkers:
    def __init__(self, device: str, threads: int, cores: int) -> None:
        """Runs `threads` tasks at once. A step that is parallel itself may use `cores`."""
        self.device, self.training_threads, self.encoder_threads = device, cores, cores
        self._threads, self._pool = threads, ThreadPoolExecutor(threads, "build")

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        running: dict[Future[Any], Task] = {}
        while True:
            while len(running) < self._threads and (task := queue.pop()):
                running[self._pool.submit(task.step, *task.arguments)] = task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()

    def close(self) -> None:
        """Waits for the running tasks, so that none writes after its build has ended."""
        self._pool.shutdown()
