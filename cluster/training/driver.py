"""A run from start to end: check, make the starting model, mine, train on workers, publish."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cluster.build.driver import build_index
from cluster.runtime.progress import Progress
from cluster.runtime.startup import connect
from cluster.training.base_model import BaseModel
from cluster.training.events import showing_progress
from cluster.training.examples import TRAINING, Examples
from cluster.training.judgments import Judgments, TrainingData
from cluster.training.mining import mine
from cluster.training.process_group import ProcessGroup
from cluster.training.runfolder import RunFolder, write_once
from cluster.training.settings import Recipe, Resources, TrainingPlan, flag
from cluster.training.teacher import Teacher
from latefleet.api.errors import InvalidArgument, LatefleetError
from latefleet.devices import choose_device
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.files import ModelFiles
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.tokenization import Tokenizer
from latefleet.index.building import check_target
from latefleet.index.history import generations, is_building
from latefleet.storage.checksums import json_digest
from latefleet.storage.locations import is_url, open_store
from latefleet.storage.store import Store

RunWorkers = Callable[[TrainingPlan, Resources], None]


@dataclass(frozen=True, slots=True)
class TrainingReport:
    model: str
    steps: int
    examples: int
    validation: list[dict[str, float]]  # each with `step` and `nDCG@10`
    resumed: bool
    seconds: float


def train_model(
    base: str,
    out: str | Path,
    data: TrainingData | None,
    *,
    teacher: str | None = None,
    recipe: Recipe,
    resources: Resources,
    overwrite: bool = False,
    run_workers: RunWorkers | None = None,
) -> TrainingReport:
    """Train a model, or resume training it. Unless `run_workers` is given, workers are Ray's."""
    began, progress = time.monotonic(), Progress()
    if is_url(out):
        raise InvalidArgument(f"{out} is a URL, but --out must be a folder")
    folder = RunFolder(Path(out).resolve())
    if (resources.workers or 1) > recipe.batch_size:
        raise InvalidArgument("each worker needs an example; raise --batch-size or lower --workers")
    if resources.device == "cuda" and resources.ray_address is None:
        choose_device("cuda")
    try:
        with folder.lock(overwrite, progress.note):
            run = _TrainingRun(BaseModel.find(base, recipe), folder, recipe, resources, progress)
            if recipe.steps == 0:
                resumed = run.save_start(overwrite)
            elif data is None:
                raise InvalidArgument("training needs --corpus, --queries and --qrels")
            else:
                resumed = run.train(data, teacher, overwrite, run_workers or _ray_workers)
    except OSError as error:
        raise LatefleetError(
            f"cannot train into {out}: {error}; check that it can be written and has space, and "
            "run the same command again"
        ) from error
    validation = [
        {"step": entry["step"], "nDCG@10": entry["nDCG@10"]}
        for entry in run.log
        if "nDCG@10" in entry
    ]
    steps, seconds = max(0, len(run.log) - 1), round(time.monotonic() - began, 3)
    return TrainingReport(str(folder.out), steps, run.examples, validation, resumed, seconds)


class _TrainingRun:
    def __init__(
        self,
        base: BaseModel,
        folder: RunFolder,
        recipe: Recipe,
        resources: Resources,
        progress: Progress,
    ) -> None:
        if base.files.folder.is_relative_to(folder.out):
            raise InvalidArgument("--out would overwrite --base; choose another folder")
        self._base, self._folder, self._progress = base, folder, progress
        self._recipe, self._resources = recipe, resources
        self._settings: dict[str, Any] = {"--base": _identity(base.files, base.spec)}
        self._settings |= {flag(name): value for name, value in asdict(recipe).items()}
        self.log: list[dict[str, float]] = []
        self.examples = 0

    def save_start(self, overwrite: bool) -> bool:
        resumed = self._folder.begin(self._settings, overwrite)
        self._start()
        self._folder.publish(self._folder.start, self._settings, [])
        return resumed

    def train(
        self, data: TrainingData, teacher_name: str | None, overwrite: bool, run_workers: RunWorkers
    ) -> bool:
        folder, recipe = self._folder, self._recipe
        teacher = None if teacher_name is None else ModelFiles.find(teacher_name)
        if teacher:
            Teacher(teacher, ProcessGroup())  # refuses an unusable one before mining
        judgments = Judgments.read(data, recipe, self._progress)
        index = None if data.negatives_index is None else open_store(data.negatives_index)
        if index and Path(index.location).is_relative_to(folder.out):
            raise InvalidArgument("--negatives-index must lie outside --out")
        self._settings |= judgments.digests | {
            "--teacher": teacher and _identity(teacher),
            "--negatives-index": index and index.location,
        }
        if resumed := folder.begin(self._settings, overwrite):
            self._progress.note("Resuming the unfinished run")
        start = self._start()
        if not (folder.path / TRAINING).exists():
            try:
                judgments.check_queries(Tokenizer(start))
                mined = self._index(index, data, overwrite)
                mine(mined, judgments, recipe, folder.path, self._progress)
            except InvalidArgument:
                if not folder.index.exists():  # nothing costly is lost
                    folder.discard()  # or the corrected command would be refused as a change
                raise
        self.examples = len(Examples(folder.path))
        steps = recipe.steps or -(-self.examples // recipe.batch_size)
        plan = TrainingPlan(
            folder=folder,
            start=start,
            teacher=teacher.reference if teacher else None,
            recipe=recipe,
            steps=steps,
            truncate=self._base.truncate,
            checkpoint_seconds=self._resources.checkpoint_seconds,
        )
        with showing_progress(plan, self.examples, self._progress):
            run_workers(plan, self._resources)
        self.log = json.loads(folder.log.read_bytes())
        folder.publish(folder.trained, self._settings, self.log)
        return resumed

    def _start(self) -> EncoderSpec:
        is_new = not self._folder.start.exists()
        try:
            write_once(self._folder.start, partial(self._base.write_start, recipe=self._recipe))
            start = resolve(self._folder.start)
            Tokenizer(start)
        except InvalidArgument:
            if is_new:  # an older run folder may hold work worth keeping
                self._folder.discard()
            raise
        return start

    def _index(self, named: Store | None, data: TrainingData, overwrite: bool) -> str:
        """The index to mine, built with the starting model if there is none yet."""
        index = named.location if named else str(self._folder.index)
        if generations(index):
            return index
        model = _keep_beside(named, self._folder.start) if named else self._folder.start
        try:
            build_index(
                data.corpus,
                index,
                model=str(model),
                truncate=self._base.truncate,
                allow_unknown_tokens=True,  # the build still reports their share
                overwrite=overwrite,
                device=self._resources.device,
                ray_address=self._resources.ray_address,
                progress=self._progress,
            )
        except InvalidArgument as error:
            raise InvalidArgument(
                f"`latefleet build` refuses to make the index to mine: {error}"
            ) from None
        return index


def _keep_beside(index: Store, start: Path) -> Path:
    """Copies the starting model next to a --negatives-index, which needs it after the run."""
    if not index.is_local:
        raise InvalidArgument(f"there is no index at {index.location}; a new one must be a folder")
    check_target(index, overwrite=False)
    model = Path(f"{index.location}.model")
    if is_building(index) and not model.exists():
        raise InvalidArgument(
            f"{index.location} holds an unfinished build; finish it, or change --negatives-index"
        )
    write_once(model, partial(shutil.copytree, start))
    if resolve(model).fingerprint != resolve(start).fingerprint:
        raise InvalidArgument(f"{model} holds another model; move it, or change --negatives-index")
    return model


def _identity(files: ModelFiles, spec: EncoderSpec | None = None) -> str:
    """A name and a digest. A checkpoint's also covers its Dense modules and encoding settings."""
    if spec:
        return f"{files.name} ({json_digest(spec.to_json() | {'revision': None}, 12)})"
    return f"{files.name} ({files.fingerprint()[:12]})"


def _ray_workers(plan: TrainingPlan, resources: Resources) -> None:
    with connect(resources.ray_address):
        from cluster.training.workers import run_on_ray  # Ray is imported once it is configured

        run_on_ray(plan, resources)
