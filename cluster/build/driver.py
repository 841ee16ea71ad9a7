"""A build from start to end: check, plan or resume, run the stages on workers, commit."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cluster.build.job import BuildPlan
from cluster.build.model import PinnedModel, check_model_kept, pin_model
from cluster.build.quality import Quality
from cluster.build.report import BuildReport, make_report
from cluster.build.resume.lock import CheckLock, lock_index
from cluster.build.resume.record import BuildRecord, first_difference, source_digest
from cluster.build.resume.scratch import remove_abandoned
from cluster.build.scan.corpus import Corpus
from cluster.build.scan.reading import ReadOptions
from cluster.build.scan.summary import CorpusSummary, scan_corpus
from cluster.build.scan.unknown_tokens import check_some_vectors, check_unknown
from cluster.build.stages import plan_units, run_stages
from cluster.build.units import Units
from cluster.build.workers import StartWorkers, lazy_workers, on_ray
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers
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
        with lock_index(store, progress.note) as check_lock:
            try:
                with lazy_workers(start_workers, pinned, check_lock) as get_workers:
                    manifest, summary = build.run(get_workers, check_lock)
            except InvalidArgument:
                check_lock()
                if build.record and not build.record.has_costly_work():
                    build.record.abandon()
                raise
            finally:
                remove_abandoned()  # by the workers that have just been stopped
            if build.record:  # only now that no worker can write to it
                with progress.stage("Clearing the work folder"):
                    build.record.end()
    seconds = time.monotonic() - started
    measured = build.quality, build.record.unknown_tokens if build.record else None
    return make_report(store, manifest, summary.bad_rows, *measured, build.resumed, seconds)


def check_rebuild(
    store: Store, newest: int, overwrite: bool, since: int | None, discard_writes: bool
) -> None:
    """An unfinished rebuild keeps the writes since it began, and remembers its --since."""
    if since is None and (earlier := BuildRecord.find(store)) and earlier.since:
        if earlier.is_dated:
            return
        newest = min(earlier.since, newest)
    check_replacement(store, newest if overwrite else 0, since, discard_writes)


@dataclass
class _Build:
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
    record: BuildRecord | None = None  # once it is this command's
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

    def run(self, get_workers: GetWorkers, check_lock: CheckLock) -> tuple[Manifest, CorpusSummary]:
        named, newest, earlier = self.named_settings, self._newest(), BuildRecord.find(self.store)
        is_committed = earlier and newest and _is_commit_of(earlier, newest)
        if earlier and is_committed:
            earlier.end()
            earlier = None
        elif not earlier:
            self.store.delete_tree(WORK)  # what a kill left of an attempt that had ended
        if newest and _source(newest).startswith(source_digest(named)):
            # With --overwrite the same input also repairs an index, and drops what was written.
            is_changed = self.overwrite and (earlier or _was_written(self.store, newest))
            may_stand = is_committed or not is_changed
            if may_stand and self._holds(
                newest, summary := self._scan(get_workers), bool(is_committed)
            ):
                return newest, summary
        generation = check_target(self.store, self.overwrite)
        # Again, since the attempt that the first check saw may have ended.
        check_rebuild(
            self.store, self.began or generation, self.overwrite, self.since, self.discard_writes
        )
        self.record, summary, units = self._plan(earlier, generation, get_workers)
        assert self.record.inputs is not None
        settings = replace(self.settings, source=source_digest(named, self.record.inputs))
        workers = get_workers(len(units))
        folders = tuple(folder.path for folder in self.corpus.folders)
        vectors = int(units.vectors.sum())
        given = folders, self.corpus.versions
        plan = BuildPlan(
            self.record.work, settings, self.model.dim, vectors, *given, workers.device
        )
        codebook, segments, self.quality = run_stages(plan, units, workers, self.progress)
        self.corpus.check_vectors_unchanged()
        content = settings, plan.dim, codebook, segments
        # An index that came while a first build was unfinished is replaced as it now stands.
        since = min(self.record.since or generation, generation)
        with self.progress.stage("Committing"):
            check_lock()
            return commit_build(self.store, since, *content, self.discard_writes), summary

    def _newest(self) -> Manifest | None:
        with suppress(DamagedIndex):
            if committed := generations(self.store):
                return read_manifest(self.store, committed[-1])
        return None

    def _holds(self, newest: Manifest, summary: CorpusSummary, is_committed: bool) -> bool:
        """Whether the index is what this command would build."""
        if _source(newest) != source_digest(self.named_settings, summary.inputs):
            return False
        if is_committed or not self.overwrite:
            return True
        with self.progress.stage("Verifying the index", "bytes") as advance:
            is_whole = not verify_index(self.store.location, newest.generation, advance).damaged
        return is_whole and newest.documents == summary.documents

    def _plan(
        self, earlier: BuildRecord | None, generation: int, get_workers: GetWorkers
    ) -> tuple[BuildRecord, CorpusSummary, Units]:
        named = self.named_settings
        difference = earlier and earlier.changed_setting(named)
        if earlier and earlier.inputs is not None:
            if not difference:
                summary = self._scan(get_workers, earlier)
                if (changed := first_difference(earlier.inputs, summary.inputs)) is None:
                    self.progress.note("Resuming the unfinished build")
                    self.resumed = True
                    return self._dated(earlier), summary, Units(**earlier.work.load(_UNITS))
                difference = f"{changed} differs from what it read"
            if not self.overwrite:
                raise InvalidArgument(
                    f"cannot resume the unfinished build in {self.store.location}: {difference}; "
                    "run it as before, or pass --overwrite to start again"
                )
        self.resumed = earlier is not None and not difference
        if earlier and difference:
            earlier = earlier.restarted(generation, named)
        record = self._dated(
            earlier or BuildRecord.begin(self.store, generation, self.began, named)
        )
        self.record = record
        summary = self._scan(get_workers, record)
        summary.check()
        work = record.work
        units, unknown = plan_units(
            work, summary, self.model, self.settings, get_workers, self.progress
        )
        check_unknown(unknown, self.allow_unknown_tokens)
        check_some_vectors(int(units.vectors.sum()))
        work.save(_UNITS, {"batches": units.batches, "table": units.table})
        return record.amended(inputs=summary.inputs, unknown_tokens=unknown), summary, units

    def _dated(self, record: BuildRecord) -> BuildRecord:
        return record if self.since is None else record.amended(since=self.since, is_dated=True)

    def _scan(self, get_workers: GetWorkers, record: BuildRecord | None = None) -> CorpusSummary:
        save_batches = record is not None and record.inputs is None
        options = ReadOptions(
            self.corpus.skip_bad_rows, record.work if record else None, save_batches
        )
        return scan_corpus(self.corpus, options, get_workers, self.progress)


def _source(manifest: Manifest) -> str:
    return manifest.build.get("source") or ""


def _was_written(store: Store, manifest: Manifest) -> bool:
    if manifest.changes or manifest.epoch != manifest.generation:
        return True
    with suppress(DamagedIndex):  # a new codebook or a switch may have folded writes in
        return has_writes(store, manifest, manifest.generation)
    return True


def _is_commit_of(record: BuildRecord, newest: Manifest) -> bool:
    """As after a kill between the commit and the end."""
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
