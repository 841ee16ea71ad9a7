"""An immutable run of documents: their compressed vectors, cell lists, ids, text and metadata."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from latefleet.api.results import Document

MAX_SEGMENT_VECTORS = 2**25  # only a segment of one longer document exceeds it
STRING_COLUMNS = {"ids": "id_offsets", "text": "text_offsets", "metadata": "metadata_offsets"}
VECTOR_COLUMNS = ("codes", "weights", "residuals")  # the fields of the codec's `Compressed`

_parse = json.JSONDecoder().raw_decode  # faster than `loads`, which also skips white space


class DocumentArrays(Protocol):
    """Consecutive documents' arrays: what `pack_documents` returns, and the VECTOR_COLUMNS."""

    def __getitem__(self, name: str, /) -> np.ndarray: ...


class Strings:
    """UTF-8 strings stored end to end. It uses memoryviews, which index faster than arrays."""

    __slots__ = ("_bytes", "_offsets")

    def __init__(self, arrays: DocumentArrays, column: str) -> None:
        self._bytes = arrays[column].data
        self._offsets = arrays[STRING_COLUMNS[column]].data

    def __getitem__(self, position: int) -> str:
        offsets = self._offsets
        return str(self._bytes[offsets[position] : offsets[position + 1]], "utf-8")

    def stored(self, position: int) -> memoryview:
        offsets = self._offsets
        return self._bytes[offsets[position] : offsets[position + 1]]

    def between(self, start: int, stop: int) -> list[str]:
        bounds = pairwise(self._offsets[start : stop + 1])
        return [str(self._bytes[begin:end], "utf-8") for begin, end in bounds]


class Segment:
    """Read-only arrays over mapped files. A document is known by its position in the segment."""

    def __init__(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        self.name, self.arrays = name, arrays
        self.columns: dict[str, Any] = {}  # the filter index of each metadata field
        self.offsets = arrays["offsets"]  # i64 [documents + 1], rows of the next three
        self.codes = arrays["codes"]  # u16 or u32 [vectors]
        self.weights = arrays["weights"]  # u8 [vectors, 2]
        self.residuals = arrays["residuals"]  # u8 [vectors, bytes]
        self.cell_offsets = arrays["cell_offsets"]  # u32 [centroids + 1], into cell_documents
        self.cell_documents = arrays["cell_documents"]  # u16 positions, ascending in each cell
        self.documents = len(self.offsets) - 1
        self.vectors = len(self.codes)
        self._ids = Strings(arrays, "ids")
        self._text = Strings(arrays, "text") if "text" in arrays else None
        self._metadata = Strings(arrays, "metadata") if "metadata" in arrays else None

    def ids(self, start: int, stop: int) -> list[str]:
        return self._ids.between(start, stop)

    def content(
        self, position: int, text: bool = True, metadata: bool = True
    ) -> tuple[str, dict[str, Any]]:
        """A document's text and metadata. One that is not asked for is returned empty."""
        return content_at(
            self._text if text else None, self._metadata if metadata else None, position
        )

    def stored_content(
        self, position: int, text: bool, metadata: bool
    ) -> tuple[memoryview | bytes, memoryview | bytes]:
        """The bytes that `content` would decode."""
        return (
            self._text.stored(position) if text and self._text else b"",
            self._metadata.stored(position) if metadata and self._metadata else b"",
        )

    def metadata(self) -> list[str]:
        """Each document's JSON, or nothing if none has any."""
        return self._metadata.between(0, self.documents) if self._metadata else []


def content_at(
    text: Strings | None, metadata: Strings | None, position: int
) -> tuple[str, dict[str, Any]]:
    fields = "" if metadata is None else metadata[position]
    return "" if text is None else text[position], _parse(fields)[0] if fields else {}


def stored_fields(document: Document) -> tuple[bytes, bytes, bytes]:
    """A checked document's bytes in each of the STRING_COLUMNS."""
    metadata = ""
    if document.metadata:
        metadata = json.dumps(document.metadata, ensure_ascii=False, separators=(",", ":"))
    return document.id.encode(), document.text.encode(), metadata.encode()


def pack_documents(documents: Sequence[Document], lengths: Iterable[int]) -> dict[str, np.ndarray]:
    """The arrays that describe `documents`, which have `lengths` vectors each."""
    return {"offsets": _offsets(lengths)} | pack_fields(map(stored_fields, documents))


def pack_fields(fields: Iterable[tuple[bytes, bytes, bytes]]) -> dict[str, np.ndarray]:
    """The STRING_COLUMNS and their offsets, from each document's `stored_fields`."""
    arrays, columns = {}, zip(*fields, strict=True)
    for (column, offsets), values in zip(STRING_COLUMNS.items(), columns, strict=True):
        arrays[column], arrays[offsets] = pack_strings(values)
    return arrays


def pack_strings(values: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    return np.frombuffer(b"".join(values), np.uint8), _offsets(map(len, values))


def _offsets(lengths: Iterable[int]) -> np.ndarray:
    return np.cumulative_sum(np.fromiter(lengths, np.int64), include_initial=True)
