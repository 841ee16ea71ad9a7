"""A build from start to end: check, resume or start, run the stages on workers, and commit."""

import errno
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cluster.build.model import newest_manifest
from cluster.build.plan import BuildPlan
from cluster.build.quality import Quality
from cluster.build.request import Replacement, Request, resolve_request
from cluster.build.resume.lock import CheckLock, lock_index
from cluster.build.resume.record import BuildRecord, changed_input, changed_setting, source_digest
from cluster.build.resume.scratch import remove_abandoned
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.corpus import Corpus, Source
from cluster.build.scan.summary import CorpusSummary, scan_corpus
from cluster.build.sources.stored import StoredDocuments
from cluster.build.stages import plan_units, run_stages
from cluster.build.units import Units
from cluster.build.workers import StartWorkers, choose_workers, lazy_workers
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import GetWorkers, Workers
from latefleet.api.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.corpus.documents import Columns
from latefleet.index.building import check_target, commit_build
from latefleet.index.leases import Lease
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
    stages: dict[str, float]  # the seconds of each, by the label that progress shows


def build_index(
    source: Source,
    location: str | Path,
    *,
    model: str | None = None,
    nbits: int | None = None,
    truncate: int | None = None,
    pool: int | None = None,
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
    """Build an index, or resume building it, from files, an index or a stream."""
    started = time.monotonic()
    progress = progress or Progress()
    start_workers = start_workers or choose_workers(ray_address, device, progress)
    store, replacement = open_store(location), Replacement(overwrite, since, discard_writes)
    with _explaining_os_errors(store):
        request = resolve_request(
            source,
            store,
            replacement,
            model=model,
            nbits=nbits,
            pool=pool,
            truncate=truncate,
            seed=seed,
            columns=columns,
            skip_bad_rows=skip_bad_rows,
        )
        with lock_index(store, progress.note) as check_lock:
            try:
                with lazy_workers(start_workers, request.model, check_lock) as get_workers:
                    choices = request, replacement, allow_unknown_tokens
                    build = _Build(store, *choices, progress, get_workers, check_lock)
                    manifest, summary = build.run()
            except InvalidArgument:
                check_lock()
                if build.record and not build.record.has_costly_work():
                    build.record.abandon(request.is_in_place)
                raise
            finally:
                remove_abandoned()  # scratch folders of the workers that were just stopped
            if build.record:  # the workers have stopped, so none can write to the work folder
                with progress.stage("Clearing the work folder"):
                    build.record.end()
    return build.report(manifest, summary, time.monotonic() - started)


@dataclass
class _Build:
    """One run of the build command, while it holds the index's lock."""

    store: Store
    request: Request
    replacement: Replacement
    allow_unknown_tokens: bool
    progress: Progress
    get_workers: GetWorkers
    check_lock: CheckLock
    record: BuildRecord | None = None  # set once this command has started or resumed it
    resumed: bool = False
    quality: Quality | None = None  # stays None if the index is up to date

    @property
    def named_settings(self) -> dict[str, Any]:
        settings, columns = self.request.settings, self.request.corpus.columns
        return {
            "--nbits": settings.nbits,
            "--truncate": settings.truncate,
            "--pool": settings.pool,
            "--seed": settings.seed,
            "--model": self.request.model.identity,
            "--id-column": columns.id,
            "--text-column": columns.text,
            "--title-column": columns.title,
            "--vectors-column": columns.vectors,
            "--column-type": list(columns.types),
            "--normalize-vectors": columns.normalize,
            "latefleet": version("latefleet"),
        }

    def run(self) -> tuple[Manifest, CorpusSummary]:
        """Resume or start the build, run its stages on the workers, and commit."""
        newest = newest_manifest(self.store)
        unfinished, was_committed = self._find_unfinished(newest)
        with self._holding_source():
            if newest and (summary := self._scan_if_up_to_date(newest, unfinished, was_committed)):
                return newest, summary
            generation = self._check_replaceable()
            record, summary, units = self._resume(unfinished) or self._start(unfinished, generation)
        if stored := self.request.stored:
            self.progress.note(f"Building from generation {stored.generation} of {stored.location}")
        self.record, workers = record, self.get_workers(len(units))
        plan = self._plan(record, summary, units, workers)
        codebook, segments, self.quality = run_stages(plan, units, workers, self.progress)
        if plan.given:
            plan.given.check_unchanged()
        # If an index appeared while a first build was unfinished, it is replaced as it is now.
        since = min(record.since or generation, generation)
        with self.progress.stage("Committing"):
            self.check_lock()
            content = plan.settings, plan.dim, codebook, segments
            writes = self.replacement.discard_writes, bool(stored and stored.has_writes)
            return commit_build(self.store, since, *content, *writes), summary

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
            stages={label: round(each, 3) for label, each in self.progress.seconds.items()},
        )

    def _holding_source(self) -> AbstractContextManager[object]:
        """Keeps clean-up away from the generation that is read."""
        stored = self.request.stored
        return Lease(open_store(stored.location), stored.generation) if stored else nullcontext()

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
        repairs = self.replacement.overwrite and not was_committed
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
        is_in_place = self.request.is_in_place
        generation = check_target(self.store, self.replacement.overwrite or is_in_place)
        if not is_in_place:
            self.replacement.check(self.store, self.request.began or generation)
        return generation

    def _resume(self, record: BuildRecord | None) -> _Prepared | None:
        """Loads the units of an unfinished build, if its settings and inputs are the same."""
        if record is None or record.inputs is None:
            return None
        if not (difference := changed_setting(record.settings, self.named_settings)):
            request = self.request
            if (
                record.stored
                and request.stored
                and record.stored["location"] == request.stored.location
            ):
                # The index may have taken writes since, but all that was read of it is saved.
                corpus = Corpus(
                    StoredDocuments(**record.stored), None, request.corpus.skip_bad_rows
                )
                request = replace(request, corpus=corpus)
            summary = self._scan(record.work, request=request)
            if (changed := changed_input(record.inputs, summary.inputs)) is None:
                self.request = request
                self.progress.note("Resuming the unfinished build")
                self.resumed = True
                return self._with_since(record), summary, Units(**record.work.load(_UNITS))
            difference = f"{changed} differs from what it read"
        if not self.replacement.overwrite:
            raise InvalidArgument(
                f"cannot resume the unfinished build in {self.store.location}: {difference}; "
                "run it as before, or pass --overwrite to start again"
            )
        return None

    def _start(self, record: BuildRecord | None, generation: int) -> _Prepared:
        """Scans the corpus and cuts it into units. An interrupted scan is continued."""
        named = self.named_settings
        if record is None:
            record = BuildRecord.begin(self.store, generation, self.request.began, named)
        elif record.inputs is None and not changed_setting(record.settings, named):
            self.resumed = True
        else:
            record = record.restarted(generation, named)
        self.record = record = self._with_since(record)
        summary = self._scan(record.work, save_batches=True)
        summary.check()
        rules = self.request.model, self.request.settings, self.allow_unknown_tokens
        units, unknown = plan_units(record.work, summary, *rules, self.get_workers, self.progress)
        record.work.save(_UNITS, {"batches": units.batches, "table": units.table})
        stored = asdict(self.request.stored) if self.request.stored else None
        planned = record.amended(inputs=summary.inputs, unknown_tokens=unknown, stored=stored)
        return planned, summary, units

    def _plan(
        self, record: BuildRecord, summary: CorpusSummary, units: Units, workers: Workers
    ) -> BuildPlan:
        request, source = self.request, source_digest(self.named_settings, record.inputs)
        return BuildPlan(
            work=record.work,
            settings=replace(request.settings, source=source),
            dim=request.model.dim,
            vectors=int(units.vectors.sum()),
            given=request.corpus.given,
            encodes=summary.to_encode > 0,
            keeps_given=summary.rows > 0 and bool(summary.to_encode or request.stored),
            has_text=summary.has_text,
            device=workers.device,
            encoder_threads=workers.encoder_threads,
        )

    def _with_since(self, record: BuildRecord) -> BuildRecord:
        if self.request.is_in_place and self.request.stored:
            return record.amended(since=self.request.stored.generation, since_was_given=False)
        since = self.replacement.since
        return record if since is None else record.amended(since=since, since_was_given=True)

    def _scan(
        self,
        work: WorkFolder | None = None,
        save_batches: bool = False,
        request: Request | None = None,
    ) -> CorpusSummary:
        request = request or self.request
        options = replace(request.read_options, work=work, save_batches=save_batches)
        return scan_corpus(request.corpus, options, self.get_workers, self.progress, "skipped")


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
