"""Reads the text, passages, metadata and vectors that a request asks for."""

import json
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from latefleet.api.metadata import select_paths
from latefleet.api.shard_results import Contents
from latefleet.api.specs import FieldSelection
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.index.segment import NO_PASSAGES
from shard_worker import cancellation
from shard_worker.documents.document_map import DocumentMap, SegmentSlice
from shard_worker.documents.locations import GIVEN, NUMBER, WHOLE

if TYPE_CHECKING:
    from latefleet.index.segment import Segment

# The room in a reply. It is lifted once the coordinator has checked the documents' sizes.
_REPLY_BYTES, _BYTES_PER_QUERY = 2**20, 2**16
_DECOMPRESSED_AT_ONCE = 8192  # vectors; decompressing needs several times their size in memory


def read_fields(
    document_map: DocumentMap, located: np.ndarray, selection: FieldSelection, queries: int
) -> Contents | None:
    """Every document's size, and the fields of those that fit a reply to so many queries."""
    if selection.fields == () and not selection.vectors:
        return None
    has_metadata = selection.has("metadata")
    only_passage = selection.has_passage and not selection.has("text")
    paths = [] if has_metadata else selection.metadata_paths
    room = inf if selection.unbounded else _REPLY_BYTES + queries * _BYTES_PER_QUERY
    stored = document_map.locations.stored(located, selection.has_passage, has_metadata)
    (texts, metadata, sizes, spans), loaded = stored, np.ones(len(stored.sizes), bool)
    if not (only_passage or paths or selection.vectors) and sum(sizes.tolist()) <= room:
        return Contents(sizes, loaded, _copies(texts), _copies(metadata), [], spans)

    blank = [b""] * len(sizes)
    codebook, kept_texts, kept_metadata = document_map.codebook, blank.copy(), blank.copy()
    vectors, passages = [], []
    hits = zip(texts, metadata, map(tuple, spans.tolist()), *located[:NUMBER].tolist(), strict=True)
    for hit, (text, own, span, slice_, at) in enumerate(hits):
        segment = document_map.slices[slice_].segment
        if only_passage and span != WHOLE:
            text = str(text, "utf-8")[span[0] : span[1]].encode()
        if paths:
            cancellation.check()
            own = json.dumps(select_paths(segment.content(at, text=False)[1], paths)).encode()
        size = len(text) + len(own)
        has_vectors = selection.vectors and (span == GIVEN or not selection.only_given)
        if has_vectors:
            size += 4 * codebook.dim * int(segment.offsets[at + 1] - segment.offsets[at])
        if fits := size <= room:
            room -= size
            kept_texts[hit], kept_metadata[hit] = bytes(text), bytes(own)
        sizes[hit], loaded[hit] = size, fits
        if has_vectors and fits:
            vectors.append(_vectors(codebook, segment, at, selection.only_given))
        elif selection.vectors:
            vectors.append(np.zeros((0, codebook.dim), np.float32))
        if selection.vectors:
            passages.append(_passages(segment, at))
    contents = Contents(sizes, loaded, kept_texts, kept_metadata, vectors, spans, (), passages)
    if only_passage:
        contents.texts, contents.passage_texts = blank, kept_texts
    return contents


def _copies(views: list[memoryview]) -> list[bytes]:
    return list(map(memoryview.tobytes, views))  # faster than `bytes`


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
