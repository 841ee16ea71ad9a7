"""A build from start to end: check, plan or resume, run the stages on workers, commit."""

import errno
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from cluster.build.corpus import Corpus
from cluster.build.model import Model, pin_model
from cluster.build.progress import Progress
from cluster.build.stages import Workers, run_stages
from cluster.build.steps import Job
from cluster.build.units import Unit, cut_units
from cluster.build.workfolder import Plan, claim, discard, read_plan, write_plan
from latefleet.errors import InvalidArgument, LatefleetError
from latefleet.index.devices import check_device, choose_device
from latefleet.index.groups import publish_group
from latefleet.index.manifest import CODEBOOKS, SEGMENTS, WORK
from latefleet.index.store import open_store
from latefleet.index.writer import IndexSettings, check_target, commit_build

# Given the number of units, the bytes a worker process needs, and whether it encodes text.
StartWorkers = Callable[[int, int, bool], AbstractContextManager[Workers]]
WORKER_BYTES = 2**29  # besides the model


@dataclass(frozen=True, slots=True)
class BuildReport:
    index: str
    generation: int
    documents: int
    vectors: int
    segments: int
    dim: int
    nbits: int
    model: str | None
    bytes: int
    bytes_per_vector: float  # text and metadata aside
    resumed: bool
    seconds: float


def build_index(
    paths: Sequence[Path],
    location: str | Path,
    *,
    model: str | None = None,
    nbits: int = 2,
    truncate: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "cpu",
    ray_address: str | None = None,
    progress: Progress | None = None,
    start_workers: StartWorkers | None = None,
) -> BuildReport:
    """Build an index, or resume building it. Unless `start_workers` is given, workers are Ray's."""
    started = time.monotonic()
    progress = progress or Progress()
    check_device(device)
    if device == "cuda" and ray_address is None:
        choose_device(device)  # refuses before the corpus is read
    start_workers = start_workers or partial(_ray_workers, ray_address, device, progress)
    store = open_store(location)
    root = store.folder
    settings = IndexSettings(nbits, seed, truncate)
    with _explaining_os_errors(root):
        if not (root / WORK).exists():  # otherwise `claim` may have leftovers to clear first
            check_target(store, overwrite)
        corpus = Corpus(paths)
        with claim(root):
            since = check_target(store, overwrite)
            pinned = pin_model(model, truncate, corpus)
            settings = replace(settings, encoder=pinned.spec.to_json() if pinned.spec else None)
            plan, resumed = _plan(root, corpus, pinned, settings, overwrite, progress)
            vectors = sum(unit.vectors for unit in plan.units)
            folders = tuple(folder.path.absolute() for folder in corpus.folders)
            memory = WORKER_BYTES + pinned.worker_bytes
            try:
                with start_workers(len(plan.units), memory, not folders) as workers:
                    job = Job(plan.work, settings, pinned.dim, vectors, folders, workers.device)
                    codebook, segments = run_stages(job, plan.units, workers, progress)
            except LatefleetError:
                if not plan.work.holds_costly_work():
                    discard(root)  # or the corrected command would be refused as a change
                raise
            corpus.check_vectors_unchanged()
            staging = plan.work.path
            published = [
                replace(each, group=publish_group(staging, each.group, store, SEGMENTS))
                for each in segments
            ]
            codebook = publish_group(staging, codebook, store, CODEBOOKS)
            manifest = commit_build(store, since, settings, job.dim, codebook, published)
            discard(root)
    size = manifest.size()
    return BuildReport(
        index=str(root),
        generation=manifest.generation,
        documents=sum(segment.documents for segment in segments),
        vectors=vectors,
        segments=len(segments),
        dim=job.dim,
        nbits=nbits,
        model=pinned.spec.name if pinned.spec else None,
        bytes=size,
        bytes_per_vector=round((size - manifest.text_size()) / vectors, 3),
        resumed=resumed,
        seconds=round(time.monotonic() - started, 3),
    )


def _plan(
    root: Path,
    corpus: Corpus,
    model: Model,
    settings: IndexSettings,
    overwrite: bool,
    progress: Progress,
) -> tuple[Plan, bool]:
    """The plan to follow, and whether it is an earlier build's."""
    with progress.stage("Checking the corpus", "documents") as advance:
        survey = corpus.survey(advance)
    named_settings = {
        "--nbits": settings.nbits,
        "--truncate": settings.truncate,
        "--seed": settings.seed,
        "--model": model.identity,
        "latefleet": version("latefleet"),
    }
    if earlier := read_plan(root):
        difference = earlier.difference(named_settings, survey.inputs)
        if difference is None:
            progress.note("Resuming the unfinished build")
            return earlier, True
        if not overwrite:
            raise InvalidArgument(
                f"cannot resume the unfinished build in {root}: {difference}; run it as before, "
                "or pass --overwrite to start again"
            )
        discard(root)
    with progress.stage("Planning", "documents", survey.documents) as advance:

        def counted(units: Iterator[tuple[Unit, dict]]) -> Iterator[tuple[Unit, dict]]:
            for unit, documents in units:
                yield unit, documents
                advance(unit.documents)

        units = counted(cut_units(corpus, survey, model.count_vectors))
        return write_plan(root, named_settings, survey.inputs, units), False


@contextmanager
def _ray_workers(
    address: str | None, device: str, progress: Progress, units: int, memory: int, encodes: bool
) -> Iterator[Workers]:
    from cluster.ray_runtime import connect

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
        yield stack.enter_context(closing(RayWorkers(crew, progress.note)))


@contextmanager
def _explaining_os_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "check that the folder can be written, on a file system with hard links"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "free some space and run the same command again; finished work is kept"
        elif error.errno == errno.ENOENT:
            fix = "every Ray node must see the index's folder and any vectors folder at one path"
        raise LatefleetError(f"cannot build {root}: {error}; {fix}") from error
