"""A build from start to end: check, resume or start, run the stages on workers, and commit."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cluster.build.model import PinnedModel, newest_manifest, pin_model
from cluster.build.plan import BuildPlan
from cluster.build.quality import Quality
from cluster.build.resume.lock import CheckLock, lock_index
from cluster.build.resume.record import BuildRecord, changed_input, changed_setting, source_digest
from cluster.build.resume.scratch import remove_abandoned
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.corpus import Corpus, Source
from cluster.build.scan.reading import ReadOptions
from cluster.build.scan.summary import CorpusSummary, scan_corpus
from cluster.build.stages import plan_units, run_stages
from cluster.build.units import Units
from cluster.build.workers import StartWorkers, lazy_workers, on_ray
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers
from latefleet.api.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.corpus.documents import Columns
from latefleet.index.building import IndexSettings, check_replacement, check_target, commit_build
from latefleet.index.manifest import WORK, Manifest
from latefleet.index.updates.carry_over import has_writes
from latefleet.index.verification import verify_index
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

_UNITS = "units.npz"
_Prepared = tuple[BuildRecord, CorpusSummary, Units]


@dataclass(frozen=True, slots=True)
class BuildReport:
    index: str
    generation: int
    documents: int
    vectors: int
    segments: int
    dim: int
    nbits: int
    pool: int
    model: str | None
    bytes: int
    bytes_per_vector: float  # without text and metadata
    reconstruction_error: float | None  # these two are None if nothing was built
    sampled_recall: float | None
    unknown_tokens: float | None  # a share; None if nothing was built or there was no text
    skipped_rows: list[dict[str, Any]]
    resumed: bool
    up_to_date: bool
    seconds: float


def build_index(
    source: Source,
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
        corpus = Corpus(source, columns, skip_bad_rows)
        pinned = pin_model(store, model, settings, corpus)
        settings = replace(settings, encoder=pinned.spec.to_json() if pinned.spec else None)
        choices = allow_unknown_tokens, overwrite, since, discard_writes
        request = store, began, corpus, pinned, settings, *choices
        with lock_index(store, progress.note) as check_lock:
            try:
                with lazy_workers(start_workers, pinned, check_lock) as get_workers:
                    build = _Build(*request, progress, get_workers, check_lock)
                    manifest, summary = build.run()
            except InvalidArgument:
                check_lock()
                if build.record and not build.record.has_costly_work():
                    build.record.abandon()
                raise
            finally:
                remove_abandoned()  # scratch folders of the workers that were just stopped
            if build.record:  # the workers have stopped, so none can write to the work folder
                with progress.stage("Clearing the work folder"):
                    build.record.end()
    return build.report(manifest, summary, time.monotonic() - started)


def check_rebuild(
    store: Store, newest: int, overwrite: bool, since: int | None, discard_writes: bool
) -> None:
    """Refuses a rebuild that would lose writes without the user's consent.

    An unfinished rebuild keeps the writes made since it began, and remembers its --since.
    """
    if since is None and (earlier := BuildRecord.find(store)) and earlier.since:
        if earlier.since_was_given:
            return
        newest = min(earlier.since, newest)
    check_replacement(store, newest if overwrite else 0, since, discard_writes)


@dataclass
class _Build:
    """One run of the build command, while it holds the index's lock."""

    store: Store
    began: int  # the newest generation when the command started, or 0
    corpus: Corpus
    model: PinnedModel
    settings: IndexSettings
    allow_unknown_tokens: bool
    overwrite: bool
    since: int | None
    discard_writes: bool
    progress: Progress
    get_workers: GetWorkers
    check_lock: CheckLock
    record: BuildRecord | None = None  # set once this command has started or resumed it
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

    def run(self) -> tuple[Manifest, CorpusSummary]:
        """Resume or start the build, run its stages on the workers, and commit."""
        newest = newest_manifest(self.store)
        unfinished, was_committed = self._find_unfinished(newest)
        if newest and (summary := self._scan_if_up_to_date(newest, unfinished, was_committed)):
            return newest, summary
        generation = self._check_replaceable()
        record, summary, units = self._resume(unfinished) or self._start(unfinished, generation)
        self.record, workers = record, self.get_workers(len(units))
        plan = self._plan(record, summary, units, workers.device)
        codebook, segments, self.quality = run_stages(plan, units, workers, self.progress)
        if self.corpus.given:
            self.corpus.given.check_unchanged()
        # If an index appeared while a first build was unfinished, it is replaced as it is now.
        since = min(record.since or generation, generation)
        with self.progress.stage("Committing"):
            self.check_lock()
            content = plan.settings, plan.dim, codebook, segments
            return commit_build(self.store, since, *content, self.discard_writes), summary

    def report(self, manifest: Manifest, summary: CorpusSummary, seconds: float) -> BuildReport:
        size, quality = manifest.size(), self.quality
        return BuildReport(
            index=self.store.location,
            generation=manifest.generation,
            documents=manifest.documents,
            vectors=manifest.vectors,
            segments=len(manifest.segments),
            dim=manifest.dim,
            nbits=manifest.nbits,
            pool=manifest.build["pool"],
            model=manifest.encoder["name"] if manifest.encoder else None,
            bytes=size,
            bytes_per_vector=round((size - manifest.text_size()) / max(1, manifest.vectors), 3),
            reconstruction_error=quality.reconstruction_error if quality else None,
            sampled_recall=quality.sampled_recall if quality else None,
            unknown_tokens=self.record.unknown_tokens if self.record else None,
            skipped_rows=summary.bad_rows_as_json(),
            resumed=self.resumed,
            up_to_date=quality is None,
            seconds=round(seconds, 3),
        )

    def _find_unfinished(self, newest: Manifest | None) -> tuple[BuildRecord | None, bool]:
        """The unfinished build, and whether the last one was killed just after its commit."""
        record = BuildRecord.find(self.store)
        if record and newest and _is_commit_of(record, newest):
            record.end()
            return None, True
        if not record:
            self.store.delete_tree(WORK)  # a kill during clean-up leaves files with no record
        return record, False

    def _scan_if_up_to_date(
        self, newest: Manifest, unfinished: BuildRecord | None, was_committed: bool
    ) -> CorpusSummary | None:
        """The corpus's summary if the index already is what this command would build."""
        if not _source(newest).startswith(source_digest(self.named_settings)):
            return None
        # With --overwrite, the same input also repairs a damaged index and drops later writes.
        repairs = self.overwrite and not was_committed
        if repairs and (unfinished or _was_written(self.store, newest)):
            return None
        summary = self._scan()
        if _source(newest) != source_digest(self.named_settings, summary.inputs):
            return None
        if not repairs:
            return summary
        with self.progress.stage("Verifying the index", "bytes") as advance:
            damaged = verify_index(self.store.location, newest.generation, advance).damaged
        return None if damaged or newest.documents != summary.documents else summary

    def _check_replaceable(self) -> int:
        """Returns the newest generation, or 0. The record may have changed before the lock."""
        generation = check_target(self.store, self.overwrite)
        began = self.began or generation
        check_rebuild(self.store, began, self.overwrite, self.since, self.discard_writes)
        return generation

    def _resume(self, record: BuildRecord | None) -> _Prepared | None:
        """Loads the units of an unfinished build, if its settings and inputs are the same."""
        if record is None or record.inputs is None:
            return None
        if not (difference := changed_setting(record.settings, self.named_settings)):
            summary = self._scan(record.work)
            if (changed := changed_input(record.inputs, summary.inputs)) is None:
                self.progress.note("Resuming the unfinished build")
                self.resumed = True
                return self._with_since(record), summary, Units(**record.work.load(_UNITS))
            difference = f"{changed} differs from what it read"
        if not self.overwrite:
            raise InvalidArgument(
                f"cannot resume the unfinished build in {self.store.location}: {difference}; "
                "run it as before, or pass --overwrite to start again"
            )
        return None

    def _start(self, record: BuildRecord | None, generation: int) -> _Prepared:
        """Scans the corpus and cuts it into units. An interrupted scan is continued."""
        named = self.named_settings
        if record is None:
            record = BuildRecord.begin(self.store, generation, self.began, named)
        elif record.inputs is None and not changed_setting(record.settings, named):
            self.resumed = True
        else:
            record = record.restarted(generation, named)
        self.record = record = self._with_since(record)
        summary = self._scan(record.work, save_batches=True)
        summary.check()
        rules = self.model, self.settings, self.allow_unknown_tokens
        units, unknown = plan_units(record.work, summary, *rules, self.get_workers, self.progress)
        record.work.save(_UNITS, {"batches": units.batches, "table": units.table})
        return record.amended(inputs=summary.inputs, unknown_tokens=unknown), summary, units

    def _plan(
        self, record: BuildRecord, summary: CorpusSummary, units: Units, device: str
    ) -> BuildPlan:
        settings = replace(self.settings, source=source_digest(self.named_settings, record.inputs))
        content = self.model.dim, int(units.vectors.sum()), self.corpus.given, summary.has_text
        return BuildPlan(record.work, settings, *content, device)

    def _with_since(self, record: BuildRecord) -> BuildRecord:
        return (
            record if self.since is None else record.amended(since=self.since, since_was_given=True)
        )

    def _scan(self, work: WorkFolder | None = None, save_batches: bool = False) -> CorpusSummary:
        options = ReadOptions(self.corpus.skip_bad_rows, work, save_batches)
        return scan_corpus(self.corpus, options, self.get_workers, self.progress, "skipped")


def _source(manifest: Manifest) -> str:
    return manifest.build.get("source") or ""


def _was_written(store: Store, manifest: Manifest) -> bool:
    """Whether documents have been upserted or deleted since the index was built."""
    if manifest.changes or manifest.epoch != manifest.generation:
        return True
    with suppress(DamagedIndex):  # retraining or a swap may have merged writes into the segments
        return has_writes(store, manifest, manifest.generation)
    return True


def _is_commit_of(record: BuildRecord, newest: Manifest) -> bool:
    """Whether the recorded build committed this manifest, and was killed before cleaning up."""
    is_alike = record.inputs and _source(newest) == source_digest(record.settings, record.inputs)
    return bool(is_alike) and newest.epoch > record.began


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
