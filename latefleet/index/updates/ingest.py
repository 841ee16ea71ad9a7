"""Encodes, pools and compresses new documents with the settings that an index was built with."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.codec.codebook import Codebook, check_unit_vectors
from latefleet.encoder.cache import LoadEncoder
from latefleet.encoder.passages import NO_PASSAGES, EncodedDocument
from latefleet.index.manifest import Manifest
from latefleet.index.rows import Rows
from latefleet.index.segment import pack_documents, pack_strings


class PendingDocument(NamedTuple):
    document: Document
    encoded: EncodedDocument | None  # pooled and ready to compress; None if it is still to encode
    given: bool  # whether a caller supplied the vectors, so the text cannot recreate them
    generation: int = 0


def from_request(document: Document, manifest: Manifest) -> PendingDocument:
    if (vectors := document.vectors) is None:
        return PendingDocument(document, None, False)
    if vectors.shape[1] != manifest.dim:
        raise InvalidArgument(
            f"document {document.id!r} has vectors of dimension {vectors.shape[1]}, but this "
            f"index holds dimension {manifest.dim}; encode it with the index's model"
        )
    try:
        check_unit_vectors(vectors)
    except InvalidArgument as error:
        raise InvalidArgument(f"document {document.id!r}: {error}") from None
    return PendingDocument(document, _pooled(EncodedDocument(vectors, NO_PASSAGES), manifest), True)


def from_storage(rows: Rows, position: int) -> PendingDocument:
    given, generation = bool(rows["given"][position]), int(rows["generations"][position])
    start, stop = rows["passage_offsets"][position : position + 2]
    raw, passages = rows.raw(position), rows["passages"][start:stop]
    encoded = None if raw is None else EncodedDocument(raw, passages)
    return PendingDocument(rows.document(position), encoded, given, generation)


def with_vectors(
    batch: Sequence[PendingDocument], manifest: Manifest, load: LoadEncoder
) -> list[PendingDocument]:
    """Encodes the text of the documents that have no vectors yet."""
    texts = [pending.document for pending in batch if pending.encoded is None]
    if not texts:
        return list(batch)
    if manifest.encoder is None:
        raise InvalidArgument(
            f"document {texts[0].id!r} has no vectors, and this index has no model to encode its "
            "text with; give vectors, or build the index again with --model"
        )
    encoder, truncate = load(manifest.encoder), manifest.build.get("truncate")
    made = iter(encoder.encode_passages([document.text for document in texts], truncate))
    return [
        each._replace(encoded=_pooled(next(made), manifest)) if each.encoded is None else each
        for each in batch
    ]


def make_rows(batch: Sequence[PendingDocument], codebook: Codebook, all_raw: bool) -> Rows:
    """Compresses a batch. Caller-supplied vectors are always kept raw too, for a rebuild."""
    if not batch:
        return Rows.join([], codebook)
    vectors, passages = zip(*filter(None, (pending.encoded for pending in batch)), strict=True)
    joined = np.concatenate(vectors)
    arrays = pack_documents([pending.document for pending in batch], map(len, vectors), passages)
    arrays |= codebook.compress(joined)._asdict()
    arrays["given"] = np.array([pending.given for pending in batch], np.uint8)
    arrays["generations"] = np.array([pending.generation for pending in batch], np.int64)
    is_raw, lengths = arrays["given"].astype(bool) | all_raw, np.diff(arrays["offsets"])
    arrays["raw"] = joined[np.repeat(is_raw, lengths)]
    arrays["raw_offsets"] = np.cumulative_sum(lengths * is_raw, include_initial=True)
    return Rows(arrays, codebook)


def id_rows(generations: dict[str, int], codebook: Codebook) -> Rows:
    """Rows that have only an id and a generation. In the write-ahead log they are deletes."""
    ids, offsets = pack_strings([id_.encode() for id_ in generations])
    arrays = {"ids": ids, "id_offsets": offsets, "deleted": np.ones(len(generations), np.uint8)}
    return Rows({**arrays, "generations": np.fromiter(generations.values(), np.int64)}, codebook)


def _pooled(encoded: EncodedDocument, manifest: Manifest) -> EncodedDocument:
    # As in a build, rounding to float16 makes the codes the same with or without raw copies.
    rounded = encoded._replace(vectors=encoded.vectors.astype(np.float16))
    return rounded.pooled(manifest.build.get("pool", 1))
