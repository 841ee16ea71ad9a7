"""Schedules codebook training: chooses the units to sample, and orders codebook.py's steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

import numpy as np

from cluster.build import codebook
from cluster.build.codebook import SampleChunk, centres_file, chunk_file
from cluster.build.plan import BuildPlan
from cluster.build.units import Unit, Units, runs_of, vectors_in
from cluster.build.vectors.encoding import keep_encoded
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import Queue, Task, Workers, call
from latefleet.codec.sampling import group_rounds, pick_count, sample_size, spread_sample

# Text and streams come in whole units, and neighbouring documents are alike. So that the sample is
# varied, it is drawn from at least this many vectors and this many units, even if it needs fewer.
ENCODED_SAMPLE_VECTORS = 2**22
SAMPLED_UNITS = 256
# The sample is cut into about CHUNKS_WANTED chunks, with sizes in the range CHUNK_VECTORS. Every
# clustering task reads every chunk, so MAX_CHUNKS caps their number and overrides that range.
CHUNK_VECTORS, CHUNKS_WANTED, MAX_CHUNKS = (2**14, 2**17), 8, 256


@dataclass(frozen=True, slots=True)
class _FileTask(Task):
    files: set[str]  # its output; if that exists, the task is skipped
    amount: int = 1  # what it adds to the stage's progress
    on_device: bool = field(default=True, kw_only=True)


def train_codebook(plan: BuildPlan, units: Units, workers: Workers, progress: Progress) -> None:
    chunks, threads = _chunks(plan, units), workers.training_threads
    finished = plan.work.files(codebook.FOLDER) | plan.work.files("encoded")

    def stage(label: str, noun: str, *waves: list[_FileTask]) -> None:
        """The tasks of a wave run in parallel, after all those of the wave before."""
        total = sum(task.amount for wave in waves for task in wave)
        done = sum(task.amount for wave in waves for task in wave if task.files <= finished)
        with progress.stage(label, noun, total, done) as advance:
            for wave in waves:
                for task, _ in workers.run(Queue(t for t in wave if t.files - finished)):
                    advance(cast(_FileTask, task).amount)

    def each_chunk(kind: str, step: Callable[..., None], *more: int) -> list[_FileTask]:
        return [
            _FileTask(step, (plan, n, *more), {chunk_file(n, kind)}) for n in range(len(chunks))
        ]

    if codebook.CENTRES not in finished:
        if plan.encodes:
            runs = runs_of([unit for chunk in chunks for unit in chunk.units], plan.task_rows)
            stage("Encoding the sample", "vectors", [_encode_task(plan, run) for run in runs])
        stage("Checking and sampling", "vectors", [_draw_task(plan, chunk) for chunk in chunks])
        stage("Finding groups", "parts", *_group_centre_waves(plan, len(chunks), threads))
    stage("Sorting the sample", "parts", each_chunk("bounds", codebook.sort_chunk))
    splitting = each_chunk("centroids", codebook.split_groups, len(chunks))
    stage("Clustering", "parts", splitting)
    call(workers, codebook.join_codebook, plan.on_cpu, len(chunks))


def choose_units(vectors: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Picks units across the corpus until they hold `wanted` vectors, or all units are picked."""
    count = -(-wanted * len(vectors) // int(vectors.sum()))
    while True:
        chosen = spread_sample(len(vectors), count, seed, 0, len(vectors))
        if len(chosen) == len(vectors) or vectors[chosen].sum() >= wanted:
            return chosen
        count += 1 + count // 50


def _chunks(plan: BuildPlan, units: Units) -> list[SampleChunk]:
    size = sample_size(plan.vectors)
    wanted = max(size, ENCODED_SAMPLE_VECTORS, SAMPLED_UNITS * plan.vectors // len(units))
    if plan.given.is_stored if plan.given else not plan.encodes:
        wanted = plan.vectors
    chosen = choose_units(units.vectors, wanted, plan.settings.seed)
    *starts, population = np.cumulative_sum(units.vectors[chosen], include_initial=True).tolist()
    count = min(-(-size // int(np.clip(size // CHUNKS_WANTED, *CHUNK_VECTORS))), MAX_CHUNKS)
    runs = groupby(range(len(chosen)), lambda at: starts[at] * count // population)
    return [
        SampleChunk(number, [units[chosen[at]] for at in run], starts[run[0]], population)
        for number, run in enumerate(list(run) for _, run in runs)
    ]


def _encode_task(plan: BuildPlan, units: Sequence[Unit]) -> _FileTask:
    files = {unit.encoded_file for unit in units}
    return _FileTask(keep_encoded, (plan, units), files, vectors_in(units))


def _draw_task(plan: BuildPlan, chunk: SampleChunk) -> _FileTask:
    files, vectors = {chunk_file(chunk.number, "sample")}, vectors_in(chunk.units)
    return _FileTask(codebook.draw_chunk, (plan.on_cpu, chunk), files, vectors, on_device=False)


def _group_centre_waves(plan: BuildPlan, chunks: int, threads: int) -> Iterable[list[_FileTask]]:
    picks = pick_count(sample_size(plan.vectors), plan.vectors)
    rounds = group_rounds(picks, plan.device)
    yield [_FileTask(codebook.find_groups, (plan, chunks, threads), {centres_file(0, rounds)})]
    for moves in range(rounds):
        yield [
            _FileTask(codebook.label_picks, (plan, moves, at), {chunk_file(at, f"labels-{moves}")})
            for at in range(0, picks, codebook.SAMPLES_PER_TASK)
        ]
        yield [_FileTask(codebook.move_centres, (plan, moves), {centres_file(moves + 1, rounds)})]
