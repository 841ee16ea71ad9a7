"""Every change to a stored index, for a command, a Searcher or a coordinator."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from latefleet.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.index.manifest import Manifest
from latefleet.index.reader import Index
from latefleet.index.updates import policy, writes
from latefleet.index.updates.cleanup import clean_up, trim_cache
from latefleet.index.updates.commits import Superseded, commit_next, explaining_os_errors
from latefleet.index.updates.compaction import compact
from latefleet.index.updates.entries import LoadEncoder, encoder_loader
from latefleet.requests import check_ids
from latefleet.results import Compaction, WriteResult
from latefleet.writes import NewDocument, check_defaults, check_documents

_TIDY_EVERY = 256  # generations, for the clean-up of writes too small to need a compaction

_log = logging.getLogger(__name__)


class Editor:
    """Thread-safe, and safe beside editors in other processes."""

    def __init__(
        self,
        index: Index,
        load: LoadEncoder | None = None,
        tidy_elsewhere: Callable[[], None] | None = None,
    ) -> None:
        """Without `tidy_elsewhere`, a write that makes upkeep due does it before it ends."""
        self.index = index  # the newest that it knows of
        self._load, self._tidy_elsewhere = load or encoder_loader(), tidy_elsewhere
        self._writing, self._tidying = threading.Lock(), threading.Lock()

    def upsert(self, documents: Iterable[NewDocument]) -> WriteResult:
        if not (checked := check_documents(documents)):
            return self._write(None)
        with explaining_os_errors(self.index.store.location):
            return self._write(writes.upserted(self.index.newest(), checked, self._load))

    def delete(self, ids: Iterable[str]) -> WriteResult:
        checked = check_ids(ids)
        return self._write(writes.deleted(checked) if checked else None)

    def set_defaults(self, defaults: Mapping[str, Any]) -> int:
        checked = check_defaults(defaults)
        return self._amend(lambda head: replace(head.manifest, search_defaults=checked))

    def compact(self, *, drop_previous: bool = False) -> Compaction:
        if drop_previous and self.index.newest().manifest.previous:
            self._amend(lambda head: replace(head.manifest, previous=None))
        return self.tidy(thorough=True)

    def tidy(self, thorough: bool = False) -> Compaction:
        """Unless `thorough`, only what is due."""
        with self._tidying, explaining_os_errors(self.index.store.location):
            first = index = self.index.newest()
            while True:
                with suppress(Superseded):
                    index = self._tidied(index.newest(), thorough)
                    break
            self.index, freed = index, clean_up(index.store)
            trim_cache(index.store, index.manifest)
        manifest = index.manifest
        renewed = manifest.codebook != first.manifest.codebook
        segments, advice = len(manifest.segments), policy.advice(manifest)
        return Compaction(index.generation, segments, renewed, freed, advice)

    def _tidied(self, index: Index, thorough: bool) -> Index:
        if policy.wants_codebook(index.manifest, thorough):
            from latefleet.index.updates.renewal import renew  # Faiss is slow to import

            try:
                index = renew(index, self._load)
            except (InvalidArgument, DamagedIndex) as error:  # which must not stop the rest
                _log.warning("the index did not get a new codebook: %s", error)
        if thorough or policy.wants_compaction(index.manifest):
            index = compact(index, thorough)
        return index

    def _amend(self, change: Callable[[Index], Manifest]) -> int:
        with self._writing, explaining_os_errors(self.index.store.location):
            index = self.index = commit_next(self.index.newest(), change)
        return index.generation

    def _write(self, rows_for: writes.MakeRows | None) -> WriteResult:
        with self._writing, explaining_os_errors(self.index.store.location):
            index, existed = self.index.newest(), 0
            if rows_for is not None:
                index, existed = writes.write(index, rows_for)
            self.index = index
        manifest, generation = index.manifest, index.generation
        is_due = policy.wants_compaction(manifest) or policy.wants_codebook(manifest, False)
        if is_due or generation % _TIDY_EVERY == 0:
            generation = self._keep_up(index)
        return WriteResult(generation, existed, index.documents)

    def _keep_up(self, index: Index) -> int:
        """Returns the generation that a write to `index` is to report."""
        if self._tidy_elsewhere and not policy.is_urgent(index.manifest):
            self._tidy_elsewhere()
            return index.generation
        try:
            return self.tidy().generation
        except LatefleetError as error:  # the write itself stands
            _log.warning("the index was not compacted: %s", error)
            return index.generation
