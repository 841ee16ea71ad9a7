"""Turns staged groups into a generation, and writes a small index in this process."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import NewDocument, check_document
from latefleet.codec.sampling import spread_sample
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.history import commit, generations
from latefleet.index.leases import staging_folder
from latefleet.index.manifest import CODEBOOKS, MANIFESTS, SEGMENTS, Manifest, SegmentRecord
from latefleet.index.segment import (
    MAX_SEGMENT_VECTORS,
    VECTOR_COLUMNS,
    pack_documents,
    stage_segment,
)
from latefleet.index.updates.carry_over import check_writes, keeping_defaults, with_since
from latefleet.storage.groups import ZarrGroup, publish_group, stage_group
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook

MAX_SEED = 2**31 - 1
_MAX_RAW_VECTORS = 2**16
# What an unfinished build leaves: groups named by a digest, or the draft of a manifest.
_BUILD_LEFTOVER = re.compile(
    rf"({CODEBOOKS}|{SEGMENTS})/[0-9a-f-]{{32,}}/|{MANIFESTS}/[0-9]{{20}}\."
)


@dataclass(frozen=True, slots=True)
class IndexSettings:
    """With the documents, these decide every byte of an index."""

    nbits: int = 2
    seed: int = 0
    truncate: int | None = None
    encoder: dict[str, Any] | None = None
    pool: int = 1
    source: str | None = None  # a digest of what it was built from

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


def keeps_raw(vectors: int) -> bool:
    """Whether a build is small enough to keep float16 vectors, for the codebooks it grows into."""
    return vectors <= _MAX_RAW_VECTORS


def check_target(store: Store, overwrite: bool) -> int:
    """Refuses a place that a new index may not take. Returns its newest generation, or 0."""
    root = store.location
    if committed := generations(store):
        if not overwrite:
            raise InvalidArgument(
                f"{root} already holds an index; pass --overwrite to replace it, or choose "
                "another folder"
            )
        return committed[-1]
    if store.is_local and store.folder.is_file():
        raise InvalidArgument(f"{root} is a file; name a new or empty folder for the index")
    if store.is_local:
        names = os.listdir(root) if store.folder.exists() else []
    else:
        names = [key.partition("/")[0] for key in store.list()]
    kinds = {MANIFESTS, CODEBOOKS, SEGMENTS}
    names += [key for kind in kinds for key in store.list(kind) if not _BUILD_LEFTOVER.match(key)]
    for name in sorted(names):
        if name not in (*kinds, "lost+found") and not name.startswith("."):
            raise InvalidArgument(
                f"{root} is not an index and holds other files, such as {name!r}; name a new or "
                "empty folder"
            )
    return 0


def check_replacement(store: Store, newest: int, since: int | None, discard_writes: bool) -> int:
    """Given the generation to overwrite, or 0: the `since` that `commit_build` takes."""
    if newest:
        return check_writes(store, newest, since, discard_writes)
    if since is not None:
        raise InvalidArgument(
            "--since keeps an index's later writes; it needs one, and --overwrite"
        )
    return 0


def stage_codebook(staging: Path, name: str, codebook: "Codebook") -> ZarrGroup:
    arrays = {array: [np.asarray(values)] for array, values in codebook.arrays().items()}
    return stage_group(staging, name, arrays)


def commit_build(
    store: Store,
    since: int,
    settings: IndexSettings,
    dim: int,
    codebook: ZarrGroup,
    segments: Iterable[SegmentRecord],
    discard_writes: bool = False,
) -> Manifest:
    """Commit published groups, with whatever was written to the index after generation `since`."""
    segments = tuple(segments)
    vectors = sum(segment.vectors for segment in segments)
    manifest = Manifest(
        generation=1,
        dim=dim,
        nbits=settings.nbits,
        encoder=settings.encoder,
        build={name: getattr(settings, name) for name in ("seed", "truncate", "pool", "source")},
        codebook=codebook,
        segments=segments,
        documents=sum(segment.documents for segment in segments),
        vectors=vectors,
        trained_on=vectors,
        epoch=1,
        base=1,
        folded=0,
    )
    if since:
        from latefleet.index.updates.swap import Replay, commit_rebuild

        with keeping_defaults(store, with_since(manifest, since)) as content:
            return commit_rebuild(store, content, Replay(since, discard_writes))
    if generations(store) or not commit(store, manifest):
        raise InvalidArgument(
            f"another writer committed generation 1 of {store.location} first, and its index "
            "stands; to replace it, build again with --overwrite"
        )
    return manifest


def create_index(location: str | Path, settings: IndexSettings, dim: int) -> Manifest:
    """An index with no documents. Its codebook gives way to a trained one at the first write."""
    from latefleet.codec.clustering import train_codebook

    store = open_store(location)
    check_target(store, False)
    _check_encoder(settings.encoder, dim)
    codebook = train_codebook(np.zeros((0, dim), np.float16), 0, settings.nbits, settings.seed, 1)
    with staging_folder(store, 0) as staging:
        staged = stage_codebook(staging, "codebook", codebook)
        group = publish_group(staging, staged, store, CODEBOOKS)
    return commit_build(store, 0, settings, dim, group, ())


def write_index(
    location: str | Path,
    documents: Sequence[NewDocument],
    vectors: Sequence[np.ndarray],
    *,
    nbits: int = 2,
    seed: int = 0,
    encoder: str | Path | EncoderSpec | dict[str, Any] | None = None,
    segment_documents: int = 2**16,
    overwrite: bool = False,
    since: int | None = None,
    discard_writes: bool = False,
) -> None:
    """Index documents that fit in memory, given a [tokens, dim] array of unit vectors for each.

    `encoder` is the model that made them: a hub name, a folder, or another index's record of it.
    """
    from latefleet.codec.clustering import sample_size, train_codebook
    from latefleet.codec.codebook import check_unit_vectors

    store = open_store(location)
    cutter = SegmentCutter(segment_documents)
    newest = check_target(store, overwrite)
    since = check_replacement(store, newest, since, discard_writes)
    settings = IndexSettings(nbits, seed, encoder=_record_of(encoder))
    checked, rows = _checked(documents, vectors)
    check_unit_vectors(rows)
    _check_encoder(settings.encoder, rows.shape[1])
    total = len(rows)
    sample = rows[spread_sample(total, sample_size(total), seed, 0, total)].astype(np.float16)
    codebook = train_codebook(sample, total, nbits, seed, 1)

    def stage_segments(staging: Path) -> Iterator[SegmentRecord]:
        first_row = 0
        lengths = [len(each) for each in vectors]
        for number, run in groupby(range(len(lengths)), lambda i: cutter.place(lengths[i])):
            members = list(run)
            part = pack_documents([checked[i] for i in members], (lengths[i] for i in members))
            own = rows[first_row : first_row + part["offsets"][-1]]
            part |= dict(zip(VECTOR_COLUMNS, codebook.compress(own), strict=True))
            part |= {"raw": own.astype(np.float16), "raw_offsets": part["offsets"]}
            name, raw = f"segment-{number}", keeps_raw(total)
            staged = stage_segment(staging, name, [part], codebook.ncentroids, raw)
            yield replace(staged, group=publish_group(staging, staged.group, store, SEGMENTS))
            first_row += len(own)

    with staging_folder(store, newest) as staging:
        segments = list(stage_segments(staging))
        staged = stage_codebook(staging, "codebook", codebook)
        group = publish_group(staging, staged, store, CODEBOOKS)
        commit_build(store, since, settings, codebook.dim, group, segments, discard_writes)


def _record_of(encoder: str | Path | EncoderSpec | dict[str, Any] | None) -> dict[str, Any] | None:
    if isinstance(encoder, str | Path):
        from latefleet.encoder.checkpoint import resolve
        from latefleet.encoder.tokenization import Tokenizer

        encoder = resolve(encoder)
        Tokenizer(encoder)  # refuses one that it cannot use
    return encoder.to_json() if isinstance(encoder, EncoderSpec) else encoder


def _check_encoder(record: dict[str, Any] | None, dim: int) -> None:
    if record is None:
        return
    try:
        spec = EncoderSpec.from_json(record)
    except (TypeError, AttributeError):
        raise InvalidArgument(
            f"encoder must be a model's hub name or folder, or an index's whole record of its "
            f"model, not {record!r:.60}"
        ) from None
    if spec.dim != dim:
        raise InvalidArgument(
            f"the vectors have dimension {dim}, but model {spec.name!r} makes {spec.dim}; name "
            "the model that encoded them"
        )


def _checked(
    documents: Sequence[NewDocument], vectors: Sequence[np.ndarray]
) -> tuple[list[Document], np.ndarray]:
    """Each is checked as an upsert's is. Returns them without vectors, and all the vectors."""
    if len(documents) != len(vectors):
        raise InvalidArgument(f"{len(documents)} documents came with {len(vectors)} arrays")
    checked = []
    for position, (given, own) in enumerate(zip(documents, vectors, strict=True)):
        try:
            whole = {**given, "vectors": own} if isinstance(given, Mapping) else given
            whole = replace(whole, vectors=own) if isinstance(whole, Document) else whole
            checked.append(replace(check_document(whole), vectors=None))
        except InvalidArgument as error:
            raise InvalidArgument(f"document {position}: {error}") from None
    if len({np.shape(each)[1:] for each in vectors}) > 1 or any(v is None for v in vectors):
        raise InvalidArgument("each document's vectors must be [tokens, dim], with the same dim")
    if not any(len(each) for each in vectors):
        raise InvalidArgument("there are no vectors to index")
    [(repeated, count)] = Counter(document.id for document in checked).most_common(1)
    if count > 1:
        raise InvalidArgument(f"duplicate id {repeated!r}")
    rows = np.concatenate(vectors)
    return checked, rows if rows.dtype == np.float16 else rows.astype(np.float32, copy=False)
