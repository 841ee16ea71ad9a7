"""The stages of a build, as the driver schedules them. Each skips work that is already saved."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from cluster.build import codebook, steps
from cluster.build.model import PinnedModel, check_encodable, check_unknown, unknown_share
from cluster.build.plan import BuildPlan, group_file, recorded_group
from cluster.build.quality import Quality
from cluster.build.resume.record import GROUPS
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.sample import train_codebook
from cluster.build.scan.batches import lengths_file, pooled_lengths
from cluster.build.scan.summary import CorpusSummary
from cluster.build.scan.tokens import tokenize_batch
from cluster.build.steps import Run, segment_name
from cluster.build.units import Batch, Units, cut_units, runs_of, unit_rows, vectors_in
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers, Queue, Task, Workers, in_order
from latefleet.index.building import IndexSettings
from latefleet.index.manifest import SegmentRecord
from latefleet.storage.groups import ZarrGroup

_TEXT_BYTES_PER_VECTOR = 4  # a low estimate, used only to size the units and the worker pool
_WHOLE_PART = 2**62


def plan_units(
    work: WorkFolder,
    summary: CorpusSummary,
    model: PinnedModel,
    settings: IndexSettings,
    allow_unknown_tokens: bool,
    get_workers: GetWorkers,
    progress: Progress,
) -> tuple[Units, float | None]:
    """Cuts the corpus into units. For text, also returns the share of unknown tokens."""
    given, unknown = summary.corpus.given, np.zeros(2, np.int64)
    is_text = summary.to_encode > 0
    rows = summary.rows + is_text * summary.bytes // _TEXT_BYTES_PER_VECTOR
    max_rows = unit_rows(rows, is_text) if not given or given.is_stored else _WHOLE_PART
    names = [(name, part) for part, each in enumerate(summary.results) for name in each.batches]
    if model.encodes:
        rules = model.spec, settings.truncate, settings.pool
        tasks = (Task(tokenize_batch, (work, name, *rules)) for name, _ in names)
        counts = in_order(get_workers(1 + rows // max_rows), tasks)
    else:
        counts = (work.load(lengths_file(name)) for name, _ in names)

    def batches() -> Iterator[Batch]:
        for (name, part), counted in zip(names, counts, strict=True):
            unknown[:] += counted.get("unknown", 0)
            advance(len(lengths := counted["lengths"]))
            yield Batch(name, part, lengths, pooled_lengths(counted, settings.pool))

    label = "Tokenising" if is_text else "Counting vectors"
    with progress.stage(label, "documents", summary.documents) as advance:
        units = cut_units(batches(), max_rows)
    share = unknown_share(*unknown.tolist()) if is_text else None
    check_unknown(share, allow_unknown_tokens)
    check_encodable(int(units.vectors.sum()))
    return units, share


def run_stages(
    plan: BuildPlan, units: Units, workers: Workers, progress: Progress
) -> tuple[ZarrGroup, list[SegmentRecord], Quality]:
    """Trains the codebook and writes the segments. No manifest names them until the commit."""
    if not plan.work.has(group_file("codebook")):
        train_codebook(plan, units, workers, progress)
    plan.work.store.delete_tree(plan.work.key(codebook.FOLDER))
    _write_segments(plan, units, workers, progress)
    segments = [
        SegmentRecord(
            sum(unit.documents for unit in members),
            vectors_in(members),
            recorded_group(plan.work, segment_name(members[0].segment)),
        )
        for members in units.segments()
    ]
    quality = Quality(**plan.work.load_json(steps.QUALITY))
    return recorded_group(plan.work, "codebook"), segments, quality


def _write_segments(plan: BuildPlan, units: Units, workers: Workers, progress: Progress) -> None:
    """Assembles each segment once its units are compressed, so their files can be deleted."""
    assembled, encoded = plan.work.files(GROUPS), plan.work.files("encoded")
    # Runs that another device finished are kept, though they have other lengths.
    finished = steps.compressed_runs(plan.work)
    missing: dict[int, int] = {}  # each segment's count of runs still to compress
    waiting: dict[int, list[Run]] = {}

    def unfinished() -> Iterator[tuple[list[Run], list[Run]]]:
        for members in units.segments():
            if group_file(segment_name(members[0].segment)) not in assembled:
                runs = list(runs_of(members, plan.task_rows, finished))
                yield runs, [run for run in runs if run[0].number not in finished]

    def tasks() -> Iterator[Task]:
        for runs, left in unfinished():
            segment = runs[0][0].segment
            missing[segment], waiting[segment] = len(left), runs
            for run in left:
                saved = {unit.number for unit in run if unit.encoded_file in encoded}
                yield Task(steps.compress_units, (plan, run, saved), on_device=True)
            if not left:
                yield Task(steps.assemble_segment, (plan, waiting.pop(segment)))

    counts = [(len(left), sum(map(vectors_in, left))) for _, left in unfinished()]
    runs_left, done = sum(n for n, _ in counts), plan.vectors - sum(n for _, n in counts)
    ended = workers.run(queue := Queue(tasks()))
    label = "Encoding and compressing" if plan.encodes else "Compressing"
    with progress.stage(label, "vectors", plan.vectors, done) as advance:
        while runs_left:
            task, _ = next(ended)
            if task.step is steps.compress_units:
                run, runs_left = task.arguments[1], runs_left - 1
                advance(vectors_in(run))
                missing[segment := run[0].segment] -= 1
                if not missing[segment]:
                    queue.push(Task(steps.assemble_segment, (plan, waiting.pop(segment))))
    with progress.stage("Assembling segments"):
        if not plan.work.has(steps.QUALITY):
            queue.push(Task(steps.measure_quality, (plan,), on_device=True))
        deque(ended, maxlen=0)
