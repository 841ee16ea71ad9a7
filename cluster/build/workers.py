"""Starts a build's workers, here or on Ray, but only once there is work for them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

from cluster.build import steps
from cluster.build.model import PinnedModel
from cluster.build.plan import GPU_THREADS
from cluster.build.resume.lock import CheckLock
from cluster.build.vectors.device import load_model
from cluster.runtime.progress import Progress
from cluster.runtime.startup import address_of_job, connect
from cluster.runtime.tasks import GetWorkers, Queue, Task, Workers
from cluster.runtime.thread_pool import ThreadWorkers
from latefleet.cores import usable_cores
from latefleet.devices import check_device, choose_device

# So few units are about 2 MB of text, or 30 million given vectors: a few minutes of one core.
MOST_UNITS_WITHOUT_RAY = 64
# With a GPU, one core tokenises this many times that text in about the time Ray takes to start.
_GPU_TEXT_FACTOR = 16

StartWorkers = Callable[[int, PinnedModel], AbstractContextManager[Workers]]  # takes the units


class _LockCheckingWorkers:
    """Checks the index's lock after every task, so that a build that has lost it stops."""

    def __init__(self, workers: Workers, check: CheckLock) -> None:
        self.device, self.training_threads = workers.device, workers.training_threads
        self.encoder_threads = workers.encoder_threads
        self._workers, self._check = workers, check

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        for ended in self._workers.run(queue):
            self._check()
            yield ended


@contextmanager
def lazy_workers(
    start: StartWorkers, model: PinnedModel, check: CheckLock = lambda: None
) -> Iterator[GetWorkers]:
    """Yields a function that starts the workers at its first call. They stop on exit."""
    started: list[Workers] = []

    def get_workers(units: int) -> Workers:
        if not started:
            workers = stack.enter_context(start(units, model))
            started.append(_LockCheckingWorkers(workers, check))
        return started[0]

    with ExitStack() as stack:
        yield get_workers


def choose_workers(address: str | None, device: str, progress: Progress) -> StartWorkers:
    """A cluster's if there is one, and otherwise threads or a private Ray, by the work's size."""
    address = address or address_of_job()
    check_device(device)
    if device == "cuda" and address is None:
        choose_device(device)  # refuses before the corpus is read

    @contextmanager
    def in_process(model: PinnedModel) -> Iterator[Workers]:
        cores, chosen = usable_cores(), "cuda" if device == "cuda" else "cpu"
        # The CPU's encoder divides its work among the cores itself.
        threads = GPU_THREADS if chosen == "cuda" else 1 if model.encodes else cores
        try:
            with closing(ThreadWorkers(chosen, threads, cores)) as workers:
                yield workers
        finally:
            steps.forget()

    @contextmanager
    def on_ray(units: int, model: PinnedModel) -> Iterator[Workers]:
        with ExitStack() as stack:
            with progress.stage("Starting Ray" if address is None else "Joining Ray"):
                stack.enter_context(connect(address))
                from cluster.build.pool_size import start_pool

                needs = units, model.worker_bytes, address is not None, model.encodes
                workers = stack.enter_context(closing(start_pool(device, *needs, progress.note)))
            if workers.device != "cpu" and model.encodes and model.spec:
                workers.prepare(load_model, workers.device, model.spec.to_json())
            yield workers

    def start(units: int, model: PinnedModel) -> AbstractContextManager[Workers]:
        factor = _GPU_TEXT_FACTOR if device == "cuda" and model.encodes else 1
        is_small = address is None and units <= MOST_UNITS_WITHOUT_RAY * factor
        return in_process(model) if is_small else on_ray(units, model)

    return start
