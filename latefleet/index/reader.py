"""Opens one generation of a stored index."""

import resource
import threading
from collections.abc import Callable, Collection, Mapping
from copy import copy
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from latefleet.api.errors import LatefleetError, Unavailable
from latefleet.api.status import Status, ViewKey
from latefleet.codec.codebook import Codebook
from latefleet.index.history import descends, find_generation, generations, read_header
from latefleet.index.manifest import (
    ChangesFile,
    Manifest,
    SegmentRecord,
    manifest_key,
    read_manifest,
)
from latefleet.index.rows import RAGGED, Rows
from latefleet.index.segment import Segment
from latefleet.index.updates.policy import advice
from latefleet.index.wal import read_wal
from latefleet.storage.checksums import check_size
from latefleet.storage.groups import MappedGroup, RowSpans
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

_OTHER_FILES = 512
_LISTED_SECONDS = 0.25
Loaded = TypeVar("Loaded")


class Index:
    """One generation, which never changes. Reading it writes nothing to the index."""

    def __init__(self, store: Store, manifest: Manifest, other: "Index | None" = None) -> None:
        """`other` is another generation of this index. Files that it has loaded are shared."""
        self.store, self.manifest = store, manifest
        # Generations that descend from one another share this token. A restored or replaced index
        # reuses generation numbers, so they are comparable only when the tokens are the same.
        self.history: object = other.history if other else object()
        self._listed: float = other._listed if other else -inf  # when manifests were last listed
        self.generation, self.encoder = manifest.generation, manifest.encoder
        self.dim, self.nbits = manifest.dim, manifest.nbits
        self.documents, self.vectors = manifest.documents, manifest.vectors
        self._groups = {segment.name: segment.group for segment in manifest.segments}
        self._loading = threading.RLock()
        known = other._loaded if other else {}
        self._loaded: dict[str, dict[str, Any]] = {p: known.get(p, {}) for p in manifest.paths}
        for group in manifest.groups:
            if store.is_local and group.path not in known:
                for key, record in group.keyed_files().items():
                    check_size(store.folder / key, record)
        _allow_open_files(sum(len(group.arrays) for group in manifest.groups))
        stored = manifest.codebook
        self.codebook = self.once(stored.path, "", lambda: Codebook(**stored.map_arrays(store)))

    @classmethod
    def open(cls, location: str | Path | Store, generation: int | None = None) -> "Index":
        """Open the newest generation, or the one given, checking that its files are all there."""
        store = open_store(location)
        return cls(store, read_manifest(store, find_generation(store, generation)))

    @property
    def bytes(self) -> int:
        return self.manifest.size()

    @property
    def epoch(self) -> tuple[object, int]:
        """Equal for generations that differ only by writes and compactions."""
        return self.history, self.manifest.epoch

    def status(self) -> Status:
        return Status(
            generation=self.generation,
            documents=self.documents,
            vectors=self.vectors,
            bytes=self.bytes,
            dim=self.dim,
            nbits=self.nbits,
            model=self.encoder["name"] if self.encoder else "",
            search_defaults=dict(self.manifest.search_defaults),
            advice=advice(self.manifest),
        )

    def view_key(self, mapped: "Index") -> ViewKey:
        """The key of this generation when it is searched on the segments of `mapped`."""
        checksum = int(self.manifest.header.checksum[:16], 16)
        return ViewKey(mapped.manifest.base_digest, self.generation, checksum)

    def newest(self, known: "Index | None" = None, *, quick: bool = False) -> "Index":
        """The store's newest generation, even of another index. `known` is reused if it matches.

        `quick` may miss a generation. That is safe for a writer, whose commit would then fail.
        """
        if quick and (last := known or self)._seems_newest():
            return self._newest_of([last.generation], known, last._listed)
        now = monotonic()
        return self._newest_of(generations(self.store, self.generation), known, now)

    def _seems_newest(self) -> bool:
        """Avoids listing the manifests, which is slower than a write when there are many."""
        store, is_recent = self.store, monotonic() < self._listed + _LISTED_SECONDS
        return (
            store.is_local
            and is_recent
            and not store.exists(manifest_key(self.generation + 1))
            and read_header(store, self.generation) == self.manifest.header
        )

    def _newest_of(self, listed: list[int], known: "Index | None", when: float) -> "Index":
        store, own, first = self.store, self.manifest.header, read_header(self.store, 1)
        is_intact = listed and (first is None or first.checksum == own.origin)
        generation = listed[-1] if is_intact else find_generation(store)
        header = read_header(store, generation)
        if header == own:
            self._listed = when
            return self
        known = known if known and known.manifest.header == header else None
        manifest = known.manifest if known else self.manifest_at(generation)
        if not descends(store, manifest.header, own):
            return Index(store, manifest)
        index = copy(known) if known else Index(store, manifest, self)
        index.history, index._listed = self.history, when
        return index

    def manifest_at(self, generation: int) -> Manifest:
        return read_manifest(self.store, generation, known=self.manifest)

    def ancestor(self, generation: int) -> "Index":
        manifest = self.manifest_at(generation)
        if not descends(self.store, self.manifest.header, manifest.header):
            raise Unavailable(f"{self.store.location} was replaced just now; try again")
        return Index(self.store, manifest, self)

    def once(self, path: str, name: str, load: Callable[[], Loaded]) -> Loaded:
        """Caches `load()` under `name`, for as long as generations use the file at `path`."""
        kept = self._loaded[path]
        if name not in kept:
            with self._loading:
                if name not in kept:
                    kept[name] = load()
        return kept[name]

    def columns(self, segment: str) -> MappedGroup:
        """A segment's arrays, each without the cost of checksumming or downloading the others."""
        group = self._groups[segment]
        return self.once(group.path, "columns", lambda: MappedGroup(self.store, group))

    def column(self, segment: str, name: str) -> np.ndarray:
        return self.columns(segment)[name]

    def segment(self, name: str, start: int = 0, stop: int | None = None) -> Segment:
        """A mapped segment, whose vectors and text may be read for documents `start` to `stop`.

        Those of the others are neither checksummed nor downloaded, unless another call asks.
        """
        columns, partial = self.columns(name), dict[str, RowSpans]()
        whole = {"ids", "metadata"} | (set() if "cell_documents" in columns else {"codes"})
        for offsets, ragged in RAGGED.items():
            if offsets in columns and (start, stop) != (0, None):
                span = columns[offsets][start], columns[offsets][-1 if stop is None else stop]
                partial |= {column: [span] for column in ragged if column not in whole}
        arrays = columns.arrays(partial)
        return self.once(self._groups[name].path, "", lambda: Segment(name, arrays))

    def offsets(self, name: str) -> np.ndarray:
        return self.column(name, "offsets")

    def deleted(self, segment: SegmentRecord) -> np.ndarray:
        """The positions that were deleted or replaced up to generation `folded`, ascending."""
        if (group := segment.deletions) is None:
            return np.zeros(0, np.uint16)
        return self.once(group.path, "", lambda: MappedGroup(self.store, group)["positions"])

    def arrays(self, record: SegmentRecord | ChangesFile) -> Mapping[str, np.ndarray]:
        if isinstance(record, ChangesFile):
            return self.rows(record).arrays
        return self.columns(record.name)

    def rows(self, record: SegmentRecord | ChangesFile) -> Rows:
        def load() -> Rows:
            if isinstance(record, ChangesFile):
                return Rows(read_wal(self.store, record), self.codebook)
            return self._rows_between(record, np.array([0]), np.array([record.documents]), RAGGED)

        return self.once(record.path, "rows", load)

    def some_rows(
        self, record: SegmentRecord | ChangesFile, positions: np.ndarray, ragged: Collection[str]
    ) -> Rows:
        """Rows of which only those at `positions` may be read, in the columns of these offsets."""
        if isinstance(record, ChangesFile):
            return self.rows(record)
        return self._rows_between(record, positions, positions + 1, {"id_offsets", *ragged})

    def _rows_between(
        self, record: SegmentRecord, starts: np.ndarray, stops: np.ndarray, ragged: Collection[str]
    ) -> Rows:
        columns = self.columns(record.name)
        arrays = {name: columns[name] for name in (*ragged, "given") if name in columns}
        spans = {
            column: zip(arrays[offsets][starts], arrays[offsets][stops], strict=True)
            for offsets in arrays.keys() & RAGGED.keys()
            for column in RAGGED[offsets]
        }
        # With no text at all, a segment was built from vectors.
        given = np.broadcast_to(np.uint8("text" not in columns), record.documents)
        return Rows({"given": given} | arrays | columns.parts(spans), self.codebook)

    def changes_after(self, generation: int) -> list[Rows]:
        """What was written since a generation of this epoch, oldest first."""
        earlier = []
        if generation < self.manifest.folded:
            before = self.ancestor(self.manifest.base - 1)
            earlier, generation = before.changes_after(generation), before.generation
        later = [self.rows(each) for each in self.manifest.changes if each.generation > generation]
        return earlier + [rows.take(rows["generations"] > generation) for rows in later]


def _allow_open_files(arrays: int) -> None:
    """Raises the open-file limit: a mapped array holds one file, or two if it has blocks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * arrays + _OTHER_FILES  # for two bases at once
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if allowed < arrays + _OTHER_FILES // 8:
        raise LatefleetError(
            f"this index maps {arrays:,} files, and the process may open only {hard:,}; "
            "raise the limit with `ulimit -n`"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
