"""The entry point for writes and maintenance, used by commands, Searchers and coordinators."""

import errno
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any, TypeVar

from latefleet.api.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.api.filters import Filter, within
from latefleet.api.requests import check_ids
from latefleet.api.results import Compaction, WriteResult
from latefleet.api.writes import (
    NewDocument,
    check_defaults,
    check_deletion,
    check_documents,
    check_patches,
)
from latefleet.encoder.cache import EncoderCache, LoadEncoder
from latefleet.forks import ForkSafePool
from latefleet.index.leases import Lease
from latefleet.index.manifest import Manifest
from latefleet.index.reader import Index
from latefleet.index.updates import commits, planning, policy, writes
from latefleet.index.updates.cleanup import clean_up, trim_cache
from latefleet.index.updates.commits import IN_PROCESS, Caller, Superseded, explaining_os_errors
from latefleet.index.updates.compaction import compact

_MAINTAIN_EVERY = 256  # generations; cleans up after writes too small to trigger a compaction
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_POLL_SECONDS = 0.2

Outcome = TypeVar("Outcome")

# Makes searches see a committed generation. It is also given the newest index that the editor has.
Publish = Callable[[int, Index], None] | None

_log = logging.getLogger(__name__)


class Editor:
    """Thread-safe, and safe beside editors in other processes."""

    def __init__(
        self,
        index: Index,
        load: LoadEncoder | None = None,
        on_due: Callable[[], None] = lambda: None,
        reencode_limit: int = 0,
    ) -> None:
        """`on_due` is called when maintenance is due, and should run `maintain` elsewhere.

        `maintain` encodes the text again for a new codebook only up to `reencode_limit` vectors.
        """
        self.index = index  # the newest generation that this editor has seen
        self._load, self._on_due = load or EncoderCache(), on_due
        self._reencode_limit = reencode_limit
        self._writing, self._maintaining = threading.Lock(), threading.Lock()

    def upsert(
        self,
        documents: Iterable[NewDocument],
        caller: Caller = IN_PROCESS,
        publish: Publish = None,
        scope: Filter | None = None,
    ) -> WriteResult:
        """The path of a write: check, encode, commit, publish."""
        checked = check_documents(documents)
        plan = planning.Upsert(checked, self._load, scope) if checked else None
        result = self._write(plan, caller, scope)
        if publish:
            publish(result.generation, self.index)
        return result

    def update(
        self,
        patches: Iterable[Mapping[str, Any]],
        caller: Caller = IN_PROCESS,
        scope: Filter | None = None,
    ) -> WriteResult:
        plan = partial(planning.update, checked := check_patches(patches), scope)
        return self._write(plan if checked else None, caller, scope)

    def delete(
        self, ids: Iterable[str], caller: Caller = IN_PROCESS, scope: Filter | None = None
    ) -> WriteResult:
        plan = partial(planning.delete, checked := check_ids(ids), scope)
        return self._write(plan if checked else None, caller, scope)

    def delete_matching(
        self, filter_: Filter | None, caller: Caller = IN_PROCESS, scope: Filter | None = None
    ) -> WriteResult:
        check_deletion(None, filter_ or {})
        scoped = within(filter_, scope)
        assert scoped is not None
        return self._write(partial(planning.delete_matching, scoped), caller, scope)

    def set_defaults(self, defaults: Mapping[str, Any], caller: Caller = IN_PROCESS) -> int:
        checked = check_defaults(defaults)
        return self._amend(lambda head: replace(head.manifest, search_defaults=checked), caller)

    def compact(self, *, drop_previous: bool = False) -> Compaction:
        if drop_previous and self.index.newest().manifest.previous:
            self._amend(lambda head: replace(head.manifest, previous=None), IN_PROCESS)
        return self.maintain(thorough=True)

    def maintain(self, thorough: bool = False) -> Compaction:
        """Retrains, compacts and cleans up. Unless `thorough`, it does only what is due."""
        store = self.index.store
        with self._maintaining, explaining_os_errors(store.location):
            first = index = self.index.newest()
            freed = clean_up(store)  # also beforehand, since the compaction may need the space
            try:
                while True:
                    with suppress(Superseded):
                        index = self.index = self._maintained(index.newest(), thorough)
                        break
            finally:
                freed += clean_up(store)
            trim_cache(store)
        manifest = index.manifest
        renewed = manifest.codebook != first.manifest.codebook
        segments, advice = len(manifest.segments), policy.advice(manifest)
        return Compaction(index.generation, segments, renewed, freed, advice)

    def _maintained(self, index: Index, thorough: bool) -> Index:
        if policy.needs_retraining(index.manifest, inf if thorough else self._reencode_limit):
            try:
                index = self._retrained(index)
            except (InvalidArgument, DamagedIndex) as error:  # the compaction must still run
                _log.warning("the index did not get a new codebook: %s", error)
        if thorough or policy.needs_compaction(index.manifest):
            index = compact(index, thorough)
        return index

    def _retrained(self, index: Index) -> Index:
        from latefleet.index.updates.retraining import retrain  # Faiss is slow to import

        return retrain(index, self._load)

    def _amend(self, change: Callable[[Index], Manifest], caller: Caller) -> int:
        index, _ = self._commit(lambda head: (commits.commit_next(head, change, caller), None))
        return index.generation

    def _write(self, plan: writes.Plan | None, caller: Caller, scope: Filter | None) -> WriteResult:
        """`plan`, which is slow, runs beside other writes, and again if one gets in its way."""
        with explaining_os_errors(self.index.store.location):
            index = self.index = self.index.newest(quick=plan is not None)
            if plan is None:
                return WriteResult(index.generation, 0, 0 if scope else index.documents)
            caller.check(index.manifest)
            with Lease(index.store, index.generation):
                planned = plan(index)
                self._wait_for_compaction(planned, caller)
                index, change = self._commit(lambda head: writes.write(head, planned, plan, caller))
        documents = 0 if scope else index.documents  # which would tell of the others
        if policy.needs_retraining_now(index.manifest, change.growth[1]):
            index = self._retrain_now(index)
        if self._is_due(index.manifest):
            self._on_due()
        return WriteResult(index.generation, len(change.found), documents, list(change.warnings))

    def _wait_for_compaction(self, change: planning.Change, caller: Caller) -> None:
        """Slows a writer that is ahead of it, since a long log makes every write and load dear."""
        index, began, size = (
            change.index,
            monotonic(),
            (change.rows.count, len(change.rows["codes"])),
        )
        while (left := began + policy.write_delay(index.manifest, *size) - monotonic()) > 0:
            caller.check(index.manifest)
            sleep(min(left, _POLL_SECONDS))
            index = index.newest(quick=True)

    def _commit(self, attempt: Callable[[Index], tuple[Index, Outcome]]) -> tuple[Index, Outcome]:
        """On a full disk, tries once more if clean-up makes room."""
        with self._writing, explaining_os_errors(self.index.store.location):
            try:
                index, outcome = attempt(self.index.newest(quick=True))
            except OSError as error:
                if error.errno not in _NO_SPACE or not clean_up(self.index.store):
                    raise
                index, outcome = attempt(self.index.newest())
            self.index = index
        return index, outcome

    def _retrain_now(self, written: Index) -> Index:
        """Retrains before a write returns. A failure is logged, and the write stands."""
        try:
            with self._maintaining, explaining_os_errors(written.store.location):
                index = written.newest()
                if policy.needs_retraining(index.manifest, 0):
                    index = self._retrained(index)
                self.index = index
                return index
        except LatefleetError as error:
            if not isinstance(error, Superseded):
                _log.warning("the index did not get a new codebook: %s", error)
            return written

    def _is_due(self, manifest: Manifest) -> bool:
        return (
            policy.needs_compaction(manifest)
            or policy.needs_retraining(manifest, self._reencode_limit)
            or manifest.generation % _MAINTAIN_EVERY == 0
        )


class LocalEditor(Editor):
    """Does its maintenance on a thread of its own, which the process waits for before it exits."""

    def __init__(
        self,
        index: Index,
        load: LoadEncoder | None = None,
        on_maintained: Callable[[Index], object] = lambda index: None,
    ) -> None:
        super().__init__(index, load, self._maintain_soon)
        self._on_maintained, self._thread = on_maintained, ForkSafePool(1, "maintenance")
        self._maintenance: Future[None] = Future()
        self._maintenance.set_result(None)

    @property
    def is_maintaining(self) -> bool:
        return not self._maintenance.done()

    def wait(self) -> None:
        """Returns when no maintenance is under way."""
        self._maintenance.result()

    def _maintain_soon(self) -> None:
        if self._maintenance.running() or self._maintenance.done():  # otherwise one is queued
            self._maintenance = self._thread.submit(self._maintain_now)

    def _maintain_now(self) -> None:
        try:
            self.maintain()
            self._on_maintained(self.index)
        except LatefleetError as error:
            _log.warning("the index was not compacted: %s", error)
