"""Starts Ray and a build's workers, but only once there is work for them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

from cluster.build.model import Model
from cluster.build.resume.lock import Check
from cluster.runtime.progress import Progress
from cluster.runtime.startup import address_of_job, connect
from cluster.runtime.tasks import Hire, Queue, Task, Workers
from latefleet.devices import check_device, choose_device

# Given the number of units, the bytes a worker process needs, and whether it encodes text.
StartWorkers = Callable[[int, int, bool], AbstractContextManager[Workers]]


class _Checked:
    """Workers that get no more tasks once the check fails."""

    def __init__(self, workers: Workers, check: Check) -> None:
        self.device, self.training_threads = workers.device, workers.training_threads
        self._workers, self._check = workers, check

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        for ended in self._workers.run(queue):
            self._check()
            yield ended


@contextmanager
def hiring(start: StartWorkers, model: Model, check: Check = lambda: None) -> Iterator[Hire]:
    hired: list[Workers] = []

    def hire(units: int) -> Workers:
        if not hired:
            workers = stack.enter_context(start(units, model.worker_bytes, model.encodes))
            hired.append(_Checked(workers, check))
        return hired[0]

    with ExitStack() as stack:
        yield hire


def on_ray(address: str | None, device: str, progress: Progress) -> StartWorkers:
    address = address or address_of_job()
    check_device(device)
    if device == "cuda" and address is None:
        choose_device(device)  # refuses before the corpus is read

    @contextmanager
    def start(units: int, memory: int, encodes: bool) -> Iterator[Workers]:
        with ExitStack() as stack:
            with progress.stage("Starting Ray" if address is None else "Joining Ray"):
                stack.enter_context(connect(address))
            from cluster.build.pool_size import choose_crew
            from cluster.runtime.worker_pool import RayWorkers

            # On a cluster that others use too, a worker of one CPU fits wherever one is free.
            share = address is None and not encodes
            crew = choose_crew(device, units, memory, share)
            if crew.gpus:
                progress.note(f"Building on GPUs; workers: {crew.processes}")
            yield stack.enter_context(closing(RayWorkers(crew, units, progress.note)))

    return start
