"""Builds a small index in this process, without Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import NewDocument, check_document
from latefleet.codec.clustering import train_codebook
from latefleet.codec.codebook import check_unit_vectors
from latefleet.codec.sampling import sample_size, spread_sample
from latefleet.encoder.spec import EncoderSpec
from latefleet.index import building
from latefleet.index.building import commit_build, keeps_raw
from latefleet.index.leases import staging_folder
from latefleet.index.segment import MAX_SEGMENT_DOCUMENTS, pack_documents
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.storage.locations import open_store


def write_index(
    location: str | Path,
    documents: Sequence[NewDocument],
    vectors: Sequence[np.ndarray],
    *,
    nbits: int = 2,
    seed: int = 0,
    encoder: str | Path | EncoderSpec | dict[str, Any] | None = None,
    segment_documents: int = MAX_SEGMENT_DOCUMENTS,
    overwrite: bool = False,
    since: int | None = None,
    discard_writes: bool = False,
) -> None:
    """Index documents that fit in memory, given a [tokens, dim] array of unit vectors for each.

    `encoder` is the model that made them: a hub name, a folder, or another index's record of it.
    """
    store = open_store(location)
    cutter = SegmentCutter(segment_documents)
    newest = building.check_target(store, overwrite)
    since = building.check_replacement(store, newest, since, discard_writes)
    settings = building.IndexSettings(nbits, seed, encoder=_record_of(encoder))
    checked, rows = _checked(documents, vectors)
    check_unit_vectors(rows)
    building.check_encoder(settings.encoder, rows.shape[1])
    total = len(rows)
    sample = rows[spread_sample(total, sample_size(total), seed, 0, total)].astype(np.float16)
    codebook = train_codebook(sample, total, nbits, seed, 1)
    lengths = [len(each) for each in vectors]
    offsets = np.cumsum([0, *lengths])

    def compressed(start: int, stop: int) -> dict[str, np.ndarray]:
        own = rows[offsets[start] : offsets[stop]]
        arrays = pack_documents(checked[start:stop], lengths[start:stop])
        raw = {"raw": own.astype(np.float16), "raw_offsets": arrays["offsets"]}
        return arrays | codebook.compress(own)._asdict() | raw

    with staging_folder(store, newest) as staging:
        writer = SegmentWriter(store, staging, codebook, is_build=True)
        batch = DocumentBatch(lengths, compressed)
        segments = list(writer.write_segments([batch], keeps_raw(total), cutter))
        group = writer.write_codebook()
        commit_build(store, since, settings, codebook.dim, group, segments, discard_writes)


def _record_of(encoder: str | Path | EncoderSpec | dict[str, Any] | None) -> dict[str, Any] | None:
    if isinstance(encoder, str | Path):
        from latefleet.encoder.checkpoint import resolve
        from latefleet.encoder.tokenization import Tokenizer

        encoder = resolve(encoder)
        Tokenizer(encoder)  # raises if the model's tokenizer is unusable
    return encoder.to_json() if isinstance(encoder, EncoderSpec) else encoder


def _checked(
    documents: Sequence[NewDocument], vectors: Sequence[np.ndarray]
) -> tuple[list[Document], np.ndarray]:
    """Checks documents as an upsert does. Returns them without vectors, and the joined vectors."""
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
