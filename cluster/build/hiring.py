"""Starts Ray and a build's workers, but only once there is work for them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from cluster.build.model import Model
from cluster.build.progress import Progress
from cluster.build.tasks import Hire, Workers
from cluster.ray_runtime import address_of_job, connect
from latefleet.index.devices import check_device, choose_device

# Given the number of units, the bytes a worker process needs, and whether it encodes text.
StartWorkers = Callable[[int, int, bool], AbstractContextManager[Workers]]


@contextmanager
def hiring(start: StartWorkers, model: Model) -> Iterator[Hire]:
    hired: list[Workers] = []

    def hire(units: int) -> Workers:
        if not hired:
            hired.append(stack.enter_context(start(units, model.worker_bytes, model.encodes)))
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
            from cluster.build.crew import choose_crew
            from cluster.build.workers import RayWorkers

            # On a cluster that others use too, a worker of one CPU fits wherever one is free.
            share = address is None and not encodes
            crew = choose_crew(device, units, memory, share)
            if crew.gpus:
                progress.note(f"Building on GPUs; workers: {crew.processes}")
            yield stack.enter_context(closing(RayWorkers(crew, units, progress.note)))

    return start
