"""Reads what one request asks for of a shard's documents."""

import json
from math import inf

from latefleet.api.metadata import select_paths
from latefleet.api.results import Document, ShardResult
from latefleet.api.specs import FieldSelection
from shard_worker import cancellation
from shard_worker.documents.document_map import DocumentMap

UNASKED_BYTES = 2**20  # of documents in a reply, until the coordinator has seen all their sizes


class Reader:
    """For one reply. It measures every document, and reads those that fit, each once."""

    def __init__(self, document_map: DocumentMap, reading: FieldSelection) -> None:
        fields = reading.fields
        self._holding, self._is_idle = document_map, fields == () and not reading.vectors
        self._text = fields is None or "text" in fields
        self._all_metadata = fields is None or "metadata" in fields
        self._paths: list[str] = []
        if fields and not self._all_metadata:
            self._paths = [each.removeprefix("metadata.") for each in fields if each != "text"]
        self._vector_bytes = 4 * document_map.codebook.dim if reading.vectors else 0
        self._room = inf if reading.unbounded else UNASKED_BYTES
        self._sizes: dict[int, int] = {}  # by number

    def fill(self, result: ShardResult, numbers: list[int]) -> ShardResult:
        """`numbers` are those of its ids."""
        if self._is_idle:
            return result
        document_map, sizes, documents = self._holding, self._sizes, []
        text, all_metadata, paths = self._text, self._all_metadata, self._paths
        addresses = document_map.addresses[numbers].tolist()
        for id_, number, (part, place) in zip(result.ids, numbers, addresses, strict=True):
            if number in sizes:
                continue
            segment = document_map.parts[part].segment
            size = segment.content_size(place, text, all_metadata)
            if paths:
                cancellation.check()
                selected = select_paths(segment.content(place, text=False)[1], paths)
                size += len(json.dumps(selected))
            if self._vector_bytes:
                size += self._vector_bytes * int(
                    segment.offsets[place + 1] - segment.offsets[place]
                )
            sizes[number] = size
            if size <= self._room:
                self._room -= size
                document = Document(id_, *segment.content(place, text, all_metadata))
                if paths:
                    document.metadata = selected
                if self._vector_bytes:
                    document.vectors = document_map.vectors_of(number)
                documents.append(document)
        result.sizes, result.documents = [sizes[number] for number in numbers], documents
        return result
