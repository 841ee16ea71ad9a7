"""A build from start to end: check, plan or resume, run the stages on workers, commit."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cluster.build.job import Job
from cluster.build.model import Model, check_model_kept, pin_model
from cluster.build.quality import Quality
from cluster.build.report import BuildReport, report_on
from cluster.build.resume.lock import Check, claim
from cluster.build.resume.record import Attempt, first_difference, source_of
from cluster.build.resume.scratch import remove_abandoned
from cluster.build.scan.corpus import Corpus
from cluster.build.scan.reading import Purpose
from cluster.build.scan.summary import Survey, take_survey
from cluster.build.scan.unknown_tokens import check_some_vectors, check_unknown
from cluster.build.stages import plan_units, run_stages
from cluster.build.units import Units
from cluster.build.workers import StartWorkers, hiring, on_ray
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import Hire
from latefleet.api.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.corpus.documents import Columns
from latefleet.index.history import generations
from latefleet.index.manifest import WORK, Manifest, read_manifest
from latefleet.index.updates.carry_over import has_writes
from latefleet.index.verification import verify_index
from latefleet.index.writer import IndexSettings, check_replacement, check_target, commit_build
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

_UNITS = "units.npz"


def build_index(
    paths: Sequence[str | Path],
    location: str | Path,
    *,
    model: str | None = None,
    nbits: int = 2,
    truncate: int | None = None,
    pool: int = 1,
    seed: int = 0,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
    allow_unknown_tokens: bool = False,
    overwrite: bool = False,
    since: int | None = None,
    discard_writes: bool = False,
    device: str = "cpu",
    ray_address: str | None = None,
    progress: Progress | None = None,
    start_workers: StartWorkers | None = None,
) -> BuildReport:
    """Build an index, or resume building it. Unless `start_workers` is given, workers are Ray's."""
    started = time.monotonic()
    progress = progress or Progress()
    start_workers = start_workers or on_ray(ray_address, device, progress)
    store = open_store(location)
    settings = IndexSettings(nbits, seed, truncate, pool=pool)
    with _explaining_os_errors(store):
        began = check_target(store, overwrite=True)
        check_rebuild(store, began, overwrite, since, discard_writes)
        corpus = Corpus(paths, columns, skip_bad_rows)
        check_model_kept(store, model, corpus)
        pinned = pin_model(model, settings, corpus)
        settings = replace(settings, encoder=pinned.spec.to_json() if pinned.spec else None)
        choices = allow_unknown_tokens, overwrite, since, discard_writes
        build = _Build(store, began, corpus, pinned, settings, *choices, progress)
        with claim(store, progress.note) as check_claim:
            try:
                with hiring(start_workers, pinned, check_claim) as hire:
                    manifest, survey = build.run(hire, check_claim)
            except InvalidArgument:
                check_claim()
                if build.attempt and not build.attempt.holds_costly_work():
                    build.attempt.give_up()
                raise
            finally:
                remove_abandoned()  # by the workers that have just been stopped
            if build.attempt:  # only now that no worker can write to it
                with progress.stage("Clearing the work folder"):
                    build.attempt.end()
    seconds = time.monotonic() - started
    measured = build.quality, build.attempt.unknown_tokens if build.attempt else None
    return report_on(store, manifest, survey.bad_rows, *measured, build.resumed, seconds)


def check_rebuild(
    store: Store, newest: int, overwrite: bool, since: int | None, discard_writes: bool
) -> None:
    """An unfinished rebuild keeps the writes since it began, and remembers its --since."""
    if since is None and (earlier := Attempt.find(store)) and earlier.since:
        if earlier.is_dated:
            return
        newest = min(earlier.since, newest)
    check_replacement(store, newest if overwrite else 0, since, discard_writes)


@dataclass
class _Build:
    store: Store
    began: int  # the newest generation when the command started, or 0
    corpus: Corpus
    model: Model
    settings: IndexSettings
    allow_unknown_tokens: bool
    overwrite: bool
    since: int | None
    discard_writes: bool
    progress: Progress
    attempt: Attempt | None = None  # once it is this command's
    resumed: bool = False
    quality: Quality | None = None  # stays None if the index is up to date

    @property
    def named_settings(self) -> dict[str, Any]:
        settings, columns = self.settings, self.corpus.columns
        return {
            "--nbits": settings.nbits,
            "--truncate": settings.truncate,
            "--pool": settings.pool,
            "--seed": settings.seed,
            "--model": self.model.identity,
            "--id-column": columns.id,
            "--text-column": columns.text,
            "--title-column": columns.title,
            "latefleet": version("latefleet"),
        }

    def run(self, hire: Hire, check_claim: Check) -> tuple[Manifest, Survey]:
        named, newest, earlier = self.named_settings, self._newest(), Attempt.find(self.store)
        is_committed = earlier and newest and _is_commit_of(earlier, newest)
        if earlier and is_committed:
            earlier.end()
            earlier = None
        elif not earlier:
            self.store.delete_tree(WORK)  # what a kill left of an attempt that had ended
        if newest and _source(newest).startswith(source_of(named)):
            # With --overwrite the same input also repairs an index, and drops what was written.
            is_changed = self.overwrite and (earlier or _was_written(self.store, newest))
            may_stand = is_committed or not is_changed
            if may_stand and self._holds(newest, survey := self._survey(hire), bool(is_committed)):
                return newest, survey
        generation = check_target(self.store, self.overwrite)
        # Again, since the attempt that the first check saw may have ended.
        check_rebuild(
            self.store, self.began or generation, self.overwrite, self.since, self.discard_writes
        )
        self.attempt, survey, units = self._plan(earlier, generation, hire)
        assert self.attempt.inputs is not None
        settings = replace(self.settings, source=source_of(named, self.attempt.inputs))
        workers = hire(len(units))
        folders = tuple(folder.path for folder in self.corpus.folders)
        vectors = int(units.vectors.sum())
        given = folders, self.corpus.versions
        job = Job(self.attempt.work, settings, self.model.dim, vectors, *given, workers.device)
        codebook, segments, self.quality = run_stages(job, units, workers, self.progress)
        self.corpus.check_vectors_unchanged()
        content = settings, job.dim, codebook, segments
        # An index that came while a first build was unfinished is replaced as it now stands.
        since = min(self.attempt.since or generation, generation)
        with self.progress.stage("Committing"):
            check_claim()
            return commit_build(self.store, since, *content, self.discard_writes), survey

    def _newest(self) -> Manifest | None:
        with suppress(DamagedIndex):
            if committed := generations(self.store):
                return read_manifest(self.store, committed[-1])
        return None

    def _holds(self, newest: Manifest, survey: Survey, is_committed: bool) -> bool:
        """Whether the index is what this command would build."""
        if _source(newest) != source_of(self.named_settings, survey.inputs):
            return False
        if is_committed or not self.overwrite:
            return True
        with self.progress.stage("Verifying the index", "bytes") as advance:
            is_whole = not verify_index(self.store.location, newest.generation, advance).damaged
        return is_whole and newest.documents == survey.documents

    def _plan(
        self, earlier: Attempt | None, generation: int, hire: Hire
    ) -> tuple[Attempt, Survey, Units]:
        named = self.named_settings
        difference = earlier and earlier.changed_setting(named)
        if earlier and earlier.inputs is not None:
            if not difference:
                survey = self._survey(hire, earlier)
                if (changed := first_difference(earlier.inputs, survey.inputs)) is None:
                    self.progress.note("Resuming the unfinished build")
                    self.resumed = True
                    return self._dated(earlier), survey, Units(**earlier.work.load(_UNITS))
                difference = f"{changed} differs from what it read"
            if not self.overwrite:
                raise InvalidArgument(
                    f"cannot resume the unfinished build in {self.store.location}: {difference}; "
                    "run it as before, or pass --overwrite to start again"
                )
        self.resumed = earlier is not None and not difference
        if earlier and difference:
            earlier = earlier.restarted(generation, named)
        attempt = self._dated(earlier or Attempt.begin(self.store, generation, self.began, named))
        self.attempt = attempt
        survey = self._survey(hire, attempt)
        survey.check()
        work = attempt.work
        units, unknown = plan_units(work, survey, self.model, self.settings, hire, self.progress)
        check_unknown(unknown, self.allow_unknown_tokens)
        check_some_vectors(int(units.vectors.sum()))
        work.save(_UNITS, {"batches": units.batches, "table": units.table})
        return attempt.amended(inputs=survey.inputs, unknown_tokens=unknown), survey, units

    def _dated(self, attempt: Attempt) -> Attempt:
        return attempt if self.since is None else attempt.amended(since=self.since, is_dated=True)

    def _survey(self, hire: Hire, attempt: Attempt | None = None) -> Survey:
        saves = attempt is not None and attempt.inputs is None
        purpose = Purpose(self.corpus.skips, attempt.work if attempt else None, saves)
        return take_survey(self.corpus, purpose, hire, self.progress)


def _source(manifest: Manifest) -> str:
    return manifest.build.get("source") or ""


def _was_written(store: Store, manifest: Manifest) -> bool:
    if manifest.changes or manifest.epoch != manifest.generation:
        return True
    with suppress(DamagedIndex):  # a new codebook or a switch may have folded writes in
        return has_writes(store, manifest, manifest.generation)
    return True


def _is_commit_of(attempt: Attempt, newest: Manifest) -> bool:
    """As after a kill between the commit and the end."""
    is_alike = attempt.inputs and _source(newest) == source_of(attempt.settings, attempt.inputs)
    return bool(is_alike) and newest.epoch > attempt.began


@contextmanager
def _explaining_os_errors(store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "check that the folder can be written, on a file system with hard links"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "free some space and run the same command again; finished work is kept"
        elif not store.is_local:
            fix = "check the bucket and every Ray node's credentials, then run it again to resume"
        elif error.errno == errno.ENOENT:
            fix = "every Ray node must see the index's folder and any vectors folder at one path"
        raise LatefleetError(f"cannot build {store.location}: {error}; {fix}") from error
