"""A build's order of work: sample, train, compress, assemble. What is finished is skipped."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, Protocol

from cluster.build import steps
from cluster.build.progress import Progress
from cluster.build.steps import Draw, Job, segment_name
from cluster.build.units import Unit
from latefleet.index.groups import Group
from latefleet.index.manifest import SegmentRecord
from latefleet.index.sampling import spread_sample

# Text is encoded in whole units, and neighbouring documents are alike. Sampling from more of them
# than the sample needs, up to this many vectors, brings more of the corpus into the codebook.
KEPT_VECTORS = 2**22


@dataclass(frozen=True, slots=True)
class Task:
    step: Callable[..., Any]
    arguments: tuple[Any, ...]


class Workers(Protocol):
    device: str  # as torch names it
    training_threads: int

    def run(self, queue: deque[Task]) -> Iterator[tuple[Task, Any]]: ...


def run_stages(
    job: Job, units: Sequence[Unit], workers: Workers, progress: Progress
) -> tuple[Group, list[SegmentRecord]]:
    """Returns the staged codebook and segments."""
    if job.work.staged("codebook") is None:
        sampled = _sample(job, units, workers, progress)
        with progress.stage("Training the codebook"):
            _call(workers, steps.train, job, sampled, workers.training_threads)
    job.work.drop(units, "sample")
    segments = {number: list(run) for number, run in groupby(units, lambda unit: unit.segment)}
    _compress(job, segments, workers, progress)
    records = [
        SegmentRecord(
            sum(unit.documents for unit in members),
            sum(unit.vectors for unit in members),
            _staged(job, segment_name(number)),
        )
        for number, members in segments.items()
    ]
    return _staged(job, "codebook"), records


def choose_units(units: Sequence[Unit], wanted: int, seed: int) -> list[Unit]:
    """Units spread over the corpus that hold at least `wanted` vectors, or else all of them."""
    count = -(-wanted * len(units) // sum(unit.vectors for unit in units))
    while True:
        chosen = [units[at] for at in spread_sample(len(units), count, seed, 0, len(units))]
        if len(chosen) == len(units) or sum(unit.vectors for unit in chosen) >= wanted:
            return chosen
        count += 1 + count // 50


def _sample(job: Job, units: Sequence[Unit], workers: Workers, progress: Progress) -> list[Unit]:
    with progress.stage("Starting workers"):
        size = _call(workers, steps.count_sample, job)
    if job.folders:
        label, sampled = "Checking and sampling", list(units)
    else:
        label = "Encoding the sample"
        sampled = choose_units(units, max(size, KEPT_VECTORS), job.settings.seed)
    *starts, population = accumulate((unit.vectors for unit in sampled), initial=0)
    queue = deque(
        Task(steps.sample_unit, (job, unit, Draw(population, size, start)))
        for unit, start in zip(sampled, starts, strict=True)
        if not job.work.has(unit, "sample")
    )
    done = population - sum(task.arguments[1].vectors for task in queue)
    with progress.stage(label, "vectors", population, done) as advance:
        for task, _ in workers.run(queue):
            advance(task.arguments[1].vectors)
    return sampled


def _compress(
    job: Job, segments: dict[int, list[Unit]], workers: Workers, progress: Progress
) -> None:
    """A segment is assembled as soon as it can be, so that its units' files can go."""
    queue: deque[Task] = deque()
    missing: dict[int, int] = {}
    done = job.vectors
    for number, members in segments.items():
        if job.work.staged(segment_name(number)):
            continue
        left = [unit for unit in members if not job.work.has(unit, "compressed")]
        missing[number] = len(left)
        done -= sum(unit.vectors for unit in left)
        queue.extend(Task(steps.compress_unit, (job, unit)) for unit in left)
        if not left:
            queue.appendleft(Task(steps.assemble_segment, (job, members)))

    label = "Compressing" if job.folders else "Encoding and compressing"
    with progress.stage(label, "vectors", job.vectors, done) as advance:
        for task, _ in workers.run(queue):
            if task.step is steps.assemble_segment:
                job.work.drop(task.arguments[1], "compressed")
                job.work.drop(task.arguments[1], "documents")
                continue
            unit = task.arguments[1]
            job.work.drop([unit], "encoded")
            advance(unit.vectors)
            missing[unit.segment] -= 1
            if not missing[unit.segment]:
                queue.appendleft(Task(steps.assemble_segment, (job, segments[unit.segment])))


def _call(workers: Workers, step: Callable[..., Any], *arguments: Any) -> Any:
    [(_, result)] = workers.run(deque([Task(step, arguments)]))
    return result


def _staged(job: Job, name: str) -> Group:
    group = job.work.staged(name)
    assert group is not None
    return group
