"""A build's order of work: plan, sample, train, compress, assemble. What is finished is skipped."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np

from cluster.build import codebook, steps
from cluster.build.attempt import GROUPS
from cluster.build.codebook import Chunk, chunk_file
from cluster.build.job import Job, group_file, keep_encoded, recorded_group
from cluster.build.model import Model
from cluster.build.progress import Progress
from cluster.build.quality import Quality
from cluster.build.reading import count_batch, lengths_file
from cluster.build.steps import segment_name
from cluster.build.survey import Survey
from cluster.build.tasks import Hire, Queue, Task, Workers, call
from cluster.build.units import Unit, Units, cut_units, unit_rows
from cluster.build.workfolder import WorkFolder
from latefleet.index.groups import Group
from latefleet.index.manifest import SegmentRecord
from latefleet.index.sampling import sample_size, spread_sample
from latefleet.index.writer import IndexSettings

# Text is encoded in whole units, and neighbouring documents are alike. Sampling from more of them
# than the sample needs, up to this many vectors, brings more of the corpus into the codebook.
KEPT_VECTORS = 2**22
# The least and most sampled vectors in a chunk, between which there are about CHUNKS_WANTED. Every
# chunk is read by as many tasks as there are chunks, hence the last limit, which comes first.
CHUNK_VECTORS, CHUNKS_WANTED, MAX_CHUNKS = (2**14, 2**17), 8, 256
_BYTES_A_VECTOR = 4  # of text; seldom fewer


def plan_units(
    work: WorkFolder,
    survey: Survey,
    model: Model,
    settings: IndexSettings,
    hire: Hire,
    progress: Progress,
) -> Units:
    is_text = not survey.corpus.folders
    folders = {
        batch: 0 if is_text else piece
        for piece, reading in enumerate(survey.readings)
        for batch in reading.batches
    }
    if is_text:
        rows = survey.bytes // _BYTES_A_VECTOR
        workers, lengths = hire(1 + rows // unit_rows(rows, is_text)), {}
        tasks = (Task(count_batch, (work, each, model.spec, settings.truncate)) for each in folders)
        with progress.stage("Counting tokens", "documents", survey.documents) as advance:
            for task, counted in workers.run(Queue(tasks)):
                lengths[task.arguments[1]] = counted
                advance(len(counted))
    else:
        lengths = {batch: work.load(lengths_file(batch))["lengths"] for batch in folders}
    return cut_units(
        [(b, folder, lengths[b]) for b, folder in folders.items()], settings.pool, is_text
    )


def run_stages(
    job: Job, units: Units, workers: Workers, progress: Progress
) -> tuple[Group, list[SegmentRecord], Quality]:
    """Returns the codebook and segments, which are in the index but in no generation yet."""
    if not job.work.has(group_file("codebook")):
        _train(job, _chunks(job, units), workers, progress)
    job.work.store.delete_tree(job.work.key(codebook.FOLDER))
    _compress(job, units, workers, progress)
    segments = [
        SegmentRecord(
            sum(unit.documents for unit in members),
            sum(unit.vectors for unit in members),
            recorded_group(job.work, segment_name(members[0].segment)),
        )
        for members in units.segments()
    ]
    quality = Quality(**job.work.recorded(steps.QUALITY))
    return recorded_group(job.work, "codebook"), segments, quality


def choose_units(vectors: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Given each unit's vectors: units spread over the corpus that hold `wanted`, or else all."""
    count = -(-wanted * len(vectors) // int(vectors.sum()))
    while True:
        chosen = spread_sample(len(vectors), count, seed, 0, len(vectors))
        if len(chosen) == len(vectors) or vectors[chosen].sum() >= wanted:
            return chosen
        count += 1 + count // 50


def _chunks(job: Job, units: Units) -> list[Chunk]:
    size = sample_size(job.vectors)
    wanted = job.vectors if job.folders else max(size, KEPT_VECTORS)
    chosen = choose_units(units.vectors, wanted, job.settings.seed)
    *starts, population = np.cumulative_sum(units.vectors[chosen], include_initial=True).tolist()
    count = min(-(-size // int(np.clip(size // CHUNKS_WANTED, *CHUNK_VECTORS))), MAX_CHUNKS)
    runs = groupby(range(len(chosen)), lambda at: starts[at] * count // population)
    return [
        Chunk(number, [units[chosen[at]] for at in run], starts[run[0]], population)
        for number, run in enumerate(list(run) for _, run in runs)
    ]


def _train(job: Job, chunks: list[Chunk], workers: Workers, progress: Progress) -> None:
    finished = job.work.files(codebook.FOLDER) | job.work.files("encoded")

    def stage(label: str, noun: str, tasks: Iterable[tuple[str, int, Task]]) -> None:
        """Each task comes with the file that it leaves, and its share of the count."""
        listed = list(tasks)
        left = {id(task): (task, share) for file, share, task in listed if file not in finished}
        total = sum(share for _, share, _ in listed)
        done = total - sum(share for _, share in left.values())
        with progress.stage(label, noun, total, done) as advance:
            for task, _ in workers.run(Queue(task for task, _ in left.values())):
                advance(left[id(task)][1])

    def each_chunk(kind: str, step: Callable[..., None], *more: int) -> Iterator:
        for number in range(len(chunks)):
            yield chunk_file(number, kind), 1, Task(step, (job, number, *more))

    if codebook.CENTRES not in finished:
        if not job.folders:
            units = (unit for chunk in chunks for unit in chunk.units)
            kept = ((u.encoded_file, u.vectors, Task(keep_encoded, (job, u))) for u in units)
            stage("Encoding the sample", "vectors", kept)
        drawn = (
            (chunk_file(c.number, "sample"), _vectors(c.units), Task(codebook.draw_chunk, (job, c)))
            for c in chunks
        )
        stage("Checking and sampling", "vectors", drawn)
        with progress.stage("Finding groups"):
            call(workers, codebook.find_groups, job, len(chunks), workers.training_threads)
    stage("Sorting the sample", "parts", each_chunk("bounds", codebook.sort_chunk))
    threads = 1 if job.device == "cpu" else workers.training_threads  # to keep a GPU busy
    stage(
        "Clustering", "parts", each_chunk("centroids", codebook.split_groups, len(chunks), threads)
    )
    call(workers, codebook.join_codebook, job, len(chunks))


def _compress(job: Job, units: Units, workers: Workers, progress: Progress) -> None:
    """A segment is assembled as soon as it can be, so that its units' files can go."""
    assembled = job.work.files(GROUPS)
    missing: dict[int, int] = {}  # by segment
    waiting: dict[int, list[Unit]] = {}

    def unfinished() -> Iterator[tuple[list[Unit], list[Unit]]]:
        for members in units.segments():
            if group_file(segment_name(members[0].segment)) not in assembled:
                finished = job.work.files(f"compressed/{members[0].segment}")
                yield members, [unit for unit in members if unit.compressed_file not in finished]

    def tasks() -> Iterator[Task]:
        for members, left in unfinished():
            missing[members[0].segment], waiting[members[0].segment] = len(left), members
            yield from (Task(steps.compress_unit, (job, unit)) for unit in left)
            if not left:
                yield Task(steps.assemble_segment, (job, waiting.pop(members[0].segment)))

    counts = [(len(left), _vectors(left)) for _, left in unfinished()]
    units_left, done = sum(n for n, _ in counts), job.vectors - sum(n for _, n in counts)
    queue, measure = Queue(tasks()), Task(steps.measure_quality, (job,))
    if not units_left and not job.work.has(steps.QUALITY):
        queue.push(measure)
    label = "Compressing" if job.folders else "Encoding and compressing"
    with progress.stage(label, "vectors", job.vectors, done) as advance:
        for task, _ in workers.run(queue):
            if task.step is not steps.compress_unit:
                continue
            unit = task.arguments[1]
            advance(unit.vectors)
            missing[unit.segment] -= 1
            if not missing[unit.segment]:
                queue.push(Task(steps.assemble_segment, (job, waiting.pop(unit.segment))))
            if not (units_left := units_left - 1):
                queue.push(measure)


def _vectors(units: Iterable[Unit]) -> int:
    return sum(unit.vectors for unit in units)
