"""A corpus that is one generation of an index: its documents' ids, text and metadata."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cluster.build.sources.stream import PART_BYTES, CheckedStream
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.files import File, as_file, format_of
from latefleet.corpus.records import TABLE_READERS
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.history import generations
from latefleet.index.manifest import model_identity
from latefleet.index.updates.carry_over import has_writes
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

if TYPE_CHECKING:
    from latefleet.index.lookup import Record
    from latefleet.index.reader import Index

_MOST_IN_A_PART = 2**16
_COLUMNS = ("text_offsets", "metadata_offsets", "raw_offsets")


def index_named(paths: Sequence[str | File]) -> Store | None:
    """The index that a build's input is, if it is one."""
    if len(paths) == 1 and format_of(as_file(paths[0])) not in TABLE_READERS:
        with suppress(OSError):  # reading it as a corpus gives the clearer error
            if generations(store := open_store(str(paths[0]))):
                return store
    return None


@dataclass(kw_only=True)
class StoredDocuments(CheckedStream):
    """Its fields are saved with an unfinished build, which resumes from the same generation."""

    location: str
    generation: int
    name: str
    parts: int
    part_size: int  # counts deleted documents too
    dim: int  # of the vectors that are kept; 0 if the model changes, so that none can be
    has_writes: bool  # that the index's own corpus may lack

    @classmethod
    def newest(cls, store: Store, spec: EncoderSpec | None) -> Self:
        """`spec` is the new index's model."""
        generation = generations(store)[-1]
        index, masks = _opened.__wrapped__(store.location, generation, "")
        manifest, stored = index.manifest, sum(len(mask) for _, mask in masks)
        part_size = min(1 + PART_BYTES * stored // max(1, manifest.text_size()), _MOST_IN_A_PART)
        record = spec.to_json() if spec else None
        is_same_model = model_identity(index.encoder) == model_identity(record)
        return cls(
            location=store.location,
            generation=generation,
            name=f"{manifest.header.checksum}-{is_same_model}",
            parts=max(1, -(-stored // part_size)),
            part_size=part_size,
            dim=index.dim if is_same_model else 0,
            has_writes=has_writes(store, manifest, generation),
        )

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.location

    def documents(self, part: int) -> Iterator[Any]:
        index, masks = _opened(self.location, self.generation, self.name)
        start = part * self.part_size  # from the start of the next record
        for record, mask in masks:
            first, stop = max(0, start), max(0, start + self.part_size)
            if len(positions := first + np.flatnonzero(mask[first:stop])):
                yield from self._documents(index, record, positions)
            start -= len(mask)

    def place(self, part: int, position: int) -> str:
        return self.location

    def _documents(self, index: "Index", record: "Record", positions: np.ndarray) -> Iterator[Any]:
        """Given vectors follow the rule by which a swap replays a write."""
        rows, offsets = (
            index.some_rows(record, positions, _COLUMNS),
            index.arrays(record)["offsets"],
        )
        for position in positions.tolist():
            document = rows.document(position)
            start, stop = rows["raw_offsets"][position : position + 2]
            is_given = index.encoder is None or rows["given"][position]
            if not is_given or (document.text and not self.dim):
                yield document
            elif stop - start == (length := offsets[position + 1] - offsets[position]) and (
                self.dim or not length
            ):
                yield replace(document, vectors=rows["raw"][start:stop])
            else:
                lack = "that are kept only compressed" if self.dim else "and no text to encode"
                yield InvalidArgument(
                    f"document {document.id!r} was given vectors {lack}; build from the original "
                    "vectors, or pass --skip-bad-rows to list such documents and leave them out"
                )


def forget_opened() -> None:
    _opened.cache_clear()


@lru_cache(maxsize=1)
def _opened(
    location: str, generation: int, name: str
) -> tuple["Index", list[tuple["Record", np.ndarray]]]:
    """`name` tells apart the generations of an index that was replaced."""
    from latefleet.index.lookup import live_masks  # these bring in numba
    from latefleet.index.reader import Index

    index = Index.open(location, generation)
    return index, live_masks(index)
