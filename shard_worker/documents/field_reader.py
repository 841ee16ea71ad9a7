"""Reads the text, passages, metadata and vectors that a request asks for."""

import json
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from latefleet.api.metadata import select_paths
from latefleet.api.shard_results import TO_THE_END, Contents
from latefleet.api.specs import FieldSelection
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.index.segment import NO_PASSAGES
from shard_worker import cancellation
from shard_worker.documents.document_map import DocumentMap, SegmentSlice

if TYPE_CHECKING:
    from latefleet.index.segment import Segment

# The room in a reply. It is lifted once the coordinator has checked the documents' sizes.
_REPLY_BYTES, _BYTES_PER_QUERY = 2**20, 2**16
_DECOMPRESSED_AT_ONCE = 8192  # vectors; decompressing needs several times their size in memory
_GIVEN, _WHOLE = (-1, -1), (0, TO_THE_END)


def read_fields(
    document_map: DocumentMap, rows: np.ndarray, selection: FieldSelection, queries: int
) -> Contents | None:
    """Every document's size, and the fields of those that fit a reply to so many queries."""
    if selection.fields == () and not selection.vectors:
        return None
    has_text, has_metadata = selection.has("text"), selection.has("metadata")
    only_passage = selection.has_passage and not has_text
    fields = () if has_metadata else selection.fields or ()
    paths = [each.removeprefix("metadata.") for each in fields if each.startswith("metadata.")]
    room = inf if selection.unbounded else _REPLY_BYTES + queries * _BYTES_PER_QUERY
    codebook, addresses = document_map.codebook, document_map.addresses(rows)
    sizes, loaded, spans, texts, metadata, vectors = [], [], list[int](), [], [], []
    for segment, at, row in addresses:
        span = _GIVEN if segment.is_given(at) else segment.span(at, row) or _WHOLE
        text, own = segment.stored_content(at, selection.has_passage, has_metadata)
        if only_passage and span != _WHOLE:
            text = str(text, "utf-8")[span[0] : span[1]].encode()
        if paths:
            cancellation.check()
            own = json.dumps(select_paths(segment.content(at, text=False)[1], paths)).encode()
        size = len(text) + len(own)
        has_vectors = selection.vectors and (span == _GIVEN or not selection.only_given)
        if has_vectors:
            size += 4 * codebook.dim * int(segment.offsets[at + 1] - segment.offsets[at])
        if fits := size <= room:
            room -= size
        sizes.append(size)
        loaded.append(fits)
        spans += span
        texts.append(bytes(text) if fits else b"")
        metadata.append(bytes(own) if fits else b"")
        if has_vectors and fits:
            vectors.append(_vectors(codebook, segment, at, selection.only_given))
        elif selection.vectors:
            vectors.append(np.zeros((0, codebook.dim), np.float32))
    contents = Contents(np.array(sizes, np.int64), np.array(loaded, bool), texts, metadata, vectors)
    contents.spans = np.array(spans, np.int32).reshape(-1, 2)
    if only_passage:
        contents.texts, contents.passage_texts = [b""] * len(texts), texts
    if selection.vectors:
        contents.passages = [_passages(segment, at) for segment, at, _ in addresses]
    return contents


def _passages(segment: "Segment", position: int) -> np.ndarray:
    listed = segment.ragged("passages", "passage_offsets", position)
    return NO_PASSAGES if listed is None else listed


def _vectors(codebook: Codebook, segment: "Segment", position: int, as_given: bool) -> np.ndarray:
    stored = SegmentSlice(segment, position, position + 1).stored
    raw = segment.ragged("raw", "raw_offsets", position) if as_given else None
    if raw is not None and len(raw) == len(stored.codes):
        return raw.astype(np.float32)
    vectors = np.empty((len(stored.codes), codebook.dim), np.float32)
    for start in range(0, len(vectors), _DECOMPRESSED_AT_ONCE):
        run = slice(start, start + _DECOMPRESSED_AT_ONCE)
        vectors[run] = codebook.decompress(Compressed(*(each[run] for each in stored)))
    return vectors
