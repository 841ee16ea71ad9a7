"""Reads the text, metadata and vectors that a request asks for."""

import json
from math import inf

import numpy as np

from latefleet.api.metadata import select_paths
from latefleet.api.shard_results import Contents
from latefleet.api.specs import FieldSelection
from shard_worker import cancellation
from shard_worker.documents.document_map import DocumentMap

# The room in a reply. It is lifted once the coordinator has checked the documents' sizes.
_REPLY_BYTES, _BYTES_PER_QUERY = 2**20, 2**16


def read_fields(
    document_map: DocumentMap, ordinals: np.ndarray, selection: FieldSelection, queries: int
) -> Contents | None:
    """Every document's size, and the fields of those that fit a reply to so many queries."""
    fields = selection.fields
    if fields == () and not selection.vectors:
        return None
    has_text, has_metadata = (fields is None or name in fields for name in ("text", "metadata"))
    paths = []
    if fields and not has_metadata:
        paths = [each.removeprefix("metadata.") for each in fields if each != "text"]
    vector_bytes = 4 * document_map.codebook.dim if selection.vectors else 0
    room = inf if selection.unbounded else _REPLY_BYTES + queries * _BYTES_PER_QUERY
    sizes, loaded, texts, metadata = [], [], [], []
    for slice_, at in document_map.addresses[ordinals].tolist():
        segment = document_map.slices[slice_].segment
        text, own = segment.stored_content(at, has_text, has_metadata)
        if paths:
            cancellation.check()
            own = json.dumps(select_paths(segment.content(at, text=False)[1], paths)).encode()
        size = len(text) + len(own)
        if vector_bytes:
            size += vector_bytes * int(segment.offsets[at + 1] - segment.offsets[at])
        if fits := size <= room:
            room -= size
        sizes.append(size)
        loaded.append(fits)
        texts.append(bytes(text) if fits else b"")
        metadata.append(bytes(own) if fits else b"")
    contents = Contents(np.array(sizes, np.int64), np.array(loaded, bool), texts, metadata)
    if selection.vectors:
        none = np.zeros((0, document_map.codebook.dim), np.float32)
        pairs = zip(ordinals.tolist(), loaded, strict=True)
        contents.vectors = [document_map.vectors_of(n) if fits else none for n, fits in pairs]
    return contents
