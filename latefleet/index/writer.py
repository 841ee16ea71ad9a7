"""Turns staged groups into a generation, and writes a small index in this process."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latefleet.errors import InvalidArgument
from latefleet.index.durable import sync
from latefleet.index.groups import Group, publish_group, stage_group
from latefleet.index.manifest import (
    CODEBOOKS,
    MANIFESTS,
    SEGMENTS,
    Manifest,
    SegmentRecord,
    commit,
    generations,
    index_root,
)
from latefleet.index.sampling import spread_sample
from latefleet.index.segment import (
    MAX_SEGMENT_VECTORS,
    VECTOR_COLUMNS,
    pack_documents,
    stage_segment,
)
from latefleet.results import Document

if TYPE_CHECKING:
    from latefleet.index.codec import Codebook

MAX_SEED = 2**31 - 1
DRAFT_MANIFEST = "manifest.json"


@dataclass(frozen=True, slots=True)
class IndexSettings:
    """With the documents, these decide every byte of an index."""

    nbits: int = 2
    seed: int = 0
    truncate: int | None = None
    encoder: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.nbits not in (1, 2, 4):
            raise InvalidArgument(f"nbits must be 1, 2 or 4, not {self.nbits!r}")
        if not 0 <= self.seed <= MAX_SEED:
            raise InvalidArgument(f"seed must be from 0 to {MAX_SEED:,}, not {self.seed!r}")


class SegmentCutter:
    """Numbers the segment of each document in turn, filling a segment before starting the next."""

    def __init__(self, max_documents: int = 2**16, max_vectors: int = MAX_SEGMENT_VECTORS) -> None:
        if not 1 <= max_documents <= 2**16:
            raise InvalidArgument(f"a segment holds 1 to 65,536 documents, not {max_documents}")
        self._max_documents, self._max_vectors = max_documents, max_vectors
        self._segment = self._documents = self._vectors = 0

    def place(self, length: int) -> int:
        is_full = self._documents == self._max_documents
        if self._documents and (is_full or self._vectors + length > self._max_vectors):
            self._segment += 1
            self._documents = self._vectors = 0
        self._documents += 1
        self._vectors += length
        return self._segment


def next_generation(root: Path, overwrite: bool) -> int:
    """The generation that a new index at `root` would be, if one may be written there."""
    if committed := generations(root):
        if not overwrite:
            raise InvalidArgument(
                f"{root} already holds an index; pass --overwrite to replace it, or choose "
                "another folder"
            )
        return committed[-1] + 1
    if root.exists() and not root.is_dir():
        raise InvalidArgument(f"{root} is a file; name a new or empty folder for the index")
    ours = {MANIFESTS, CODEBOOKS, SEGMENTS, "lost+found"}
    for name in sorted(os.listdir(root)) if root.exists() else ():
        if name not in ours and not name.startswith("."):
            raise InvalidArgument(
                f"{root} is not an index and holds other files, such as {name!r}; name a new or "
                "empty folder"
            )
    return 1


def stage_codebook(staging: Path, name: str, codebook: "Codebook") -> Group:
    arrays = {array: [np.asarray(values)] for array, values in codebook.arrays().items()}
    return stage_group(staging, name, arrays)


def publish(
    root: Path,
    generation: int,
    settings: IndexSettings,
    dim: int,
    staging: Path,
    codebook: Group,
    segments: Iterable[SegmentRecord],
) -> Manifest:
    """Link staged groups into the index and commit them. Until the commit it can be repeated."""
    manifest = Manifest(
        generation=generation,
        dim=dim,
        nbits=settings.nbits,
        encoder=settings.encoder,
        build={"seed": settings.seed, "truncate": settings.truncate},
        codebook=publish_group(staging, codebook, root, CODEBOOKS),
        segments=tuple(
            replace(segment, group=publish_group(staging, segment.group, root, SEGMENTS))
            for segment in segments
        ),
    )
    commit(root, manifest, staging / DRAFT_MANIFEST)
    return manifest


def write_index(
    location: str | Path,
    documents: Sequence[Document],
    vectors: Sequence[np.ndarray],
    *,
    nbits: int = 2,
    seed: int = 0,
    encoder: dict[str, Any] | None = None,
    segment_documents: int = 2**16,
    overwrite: bool = False,
) -> None:
    """Index documents that fit in memory, given a [tokens, dim] array of unit vectors for each."""
    from latefleet.index.codec import check_unit_vectors
    from latefleet.index.training import sample_size, train_codebook

    root = index_root(location)
    settings = IndexSettings(nbits, seed, encoder=encoder)
    cutter = SegmentCutter(segment_documents)
    generation = next_generation(root, overwrite)
    rows = _checked_rows(documents, vectors)
    check_unit_vectors(rows)
    total = len(rows)
    sample = rows[spread_sample(total, sample_size(total), seed, 0, total)].astype(np.float16)
    codebook = train_codebook(sample, total, nbits, seed, 1)

    def stage_segments(staging: Path) -> Iterator[SegmentRecord]:
        first_row = 0
        lengths = [len(each) for each in vectors]
        for number, run in groupby(range(len(lengths)), lambda i: cutter.place(lengths[i])):
            members = list(run)
            part = pack_documents([documents[i] for i in members], (lengths[i] for i in members))
            compressed = codebook.compress(rows[first_row : first_row + part["offsets"][-1]])
            part |= {column: getattr(compressed, column) for column in VECTOR_COLUMNS}
            yield stage_segment(staging, f"segment-{number}", [part], codebook.ncentroids)
            first_row += part["offsets"][-1]

    root.mkdir(parents=True, exist_ok=True)
    sync(root.parent)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=root) as name:
        staging = Path(name)
        segments = list(stage_segments(staging))
        staged = stage_codebook(staging, "codebook", codebook)
        publish(root, generation, settings, codebook.dim, staging, staged, segments)


def _checked_rows(documents: Sequence[Document], vectors: Sequence[np.ndarray]) -> np.ndarray:
    if len(documents) != len(vectors):
        raise InvalidArgument(f"{len(documents)} documents came with {len(vectors)} arrays")
    if not any(len(each) for each in vectors):
        raise InvalidArgument("there are no vectors to index")
    if len({each.shape[1:] for each in vectors}) > 1 or vectors[0].ndim != 2:
        raise InvalidArgument("each document's vectors must be [tokens, dim], with the same dim")
    [(repeated, count)] = Counter(document.id for document in documents).most_common(1)
    if count > 1:
        raise InvalidArgument(f"duplicate id {repeated!r}")
    rows = np.concatenate(vectors)
    return rows if rows.dtype == np.float16 else rows.astype(np.float32, copy=False)
