"""Reads the text, metadata and vectors that a request asks for."""

import json
from math import inf

from latefleet.api.metadata import select_paths
from latefleet.api.results import Document, ShardResult
from latefleet.api.specs import FieldSelection
from shard_worker import cancellation
from shard_worker.documents.document_map import DocumentMap

_REPLY_BUDGET_BYTES = 2**20  # lifted once the coordinator has checked the documents' sizes


class FieldReader:
    """Serves one reply. It reports every document's size, and reads those that fit the budget."""

    def __init__(self, document_map: DocumentMap, selection: FieldSelection) -> None:
        fields = selection.fields
        self._document_map, self._reads_nothing = (
            document_map,
            fields == () and not selection.vectors,
        )
        self._text = fields is None or "text" in fields
        self._all_metadata = fields is None or "metadata" in fields
        self._paths: list[str] = []
        if fields and not self._all_metadata:
            self._paths = [each.removeprefix("metadata.") for each in fields if each != "text"]
        self._vector_bytes = 4 * document_map.codebook.dim if selection.vectors else 0
        self._budget = inf if selection.unbounded else _REPLY_BUDGET_BYTES
        self._sizes: dict[int, int] = {}  # by ordinal

    def fill(self, result: ShardResult, ordinals: list[int]) -> ShardResult:
        """Adds documents and sizes to `result`. `ordinals` correspond to `result.ids`."""
        if self._reads_nothing:
            return result
        document_map, sizes, documents = self._document_map, self._sizes, []
        text, all_metadata, paths = self._text, self._all_metadata, self._paths
        addresses = document_map.addresses[ordinals].tolist()
        for id_, ordinal, (slice_, at) in zip(result.ids, ordinals, addresses, strict=True):
            if ordinal in sizes:
                continue
            segment = document_map.slices[slice_].segment
            size = segment.content_size(at, text, all_metadata)
            if paths:
                cancellation.check()
                selected = select_paths(segment.content(at, text=False)[1], paths)
                size += len(json.dumps(selected))
            if self._vector_bytes:
                size += self._vector_bytes * int(segment.offsets[at + 1] - segment.offsets[at])
            sizes[ordinal] = size
            if size <= self._budget:
                self._budget -= size
                document = Document(id_, *segment.content(at, text, all_metadata))
                if paths:
                    document.metadata = selected
                if self._vector_bytes:
                    document.vectors = document_map.vectors_of(ordinal)
                documents.append(document)
        result.sizes, result.documents = [sizes[ordinal] for ordinal in ordinals], documents
        return result
