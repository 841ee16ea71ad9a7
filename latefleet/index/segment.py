"""An immutable run of documents: their compressed vectors, passages, ids, text and metadata."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from latefleet.api.results import Document
from latefleet.index.derived.passage_rows import passage_rows

if TYPE_CHECKING:
    from latefleet.index.derived.id_order import IdOrder, PackedIds
    from latefleet.index.metadata.matching import MetadataIndex

MAX_SEGMENT_DOCUMENTS = 2**24
MAX_SEGMENT_VECTORS = 2**27  # only a segment of one longer document exceeds it
NO_PASSAGES = np.zeros((0, 3), np.int32)
STRING_COLUMNS = {"ids": "id_offsets", "text": "text_offsets", "metadata": "metadata_offsets"}
VECTOR_COLUMNS = ("codes", "weights", "residuals")  # the fields of the codec's `Compressed`
# Each array of offsets, and the columns whose rows it divides among documents.
RAGGED = {
    "offsets": VECTOR_COLUMNS,
    "passage_offsets": ("passages",),
    "raw_offsets": ("raw",),
    **{offsets: (column,) for column, offsets in STRING_COLUMNS.items()},
}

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

    def at(self, positions: Iterable[int]) -> list[str]:
        content, offsets = self._bytes, self._offsets
        return [str(content[offsets[at] : offsets[at + 1]], "utf-8") for at in positions]

    def stored(self, position: int) -> memoryview:
        offsets = self._offsets
        return self._bytes[offsets[position] : offsets[position + 1]]

    def between(self, start: int, stop: int) -> list[str]:
        bounds = pairwise(self._offsets[start : stop + 1])
        return [str(self._bytes[begin:end], "utf-8") for begin, end in bounds]


class Segment:
    """Read-only arrays over mapped files. A document is known by its position in the segment.

    Each passage is a *row*, and so is each document that has only one.
    """

    def __init__(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        self.name, self.arrays = name, arrays
        self.offsets = arrays["offsets"]  # i64 [documents + 1], into the next three
        self.codes = arrays["codes"]  # u16 or u32 [vectors]
        self.weights = arrays["weights"]  # u8 [vectors, 2]
        self.residuals = arrays["residuals"]  # u8 [vectors, bytes]
        self.documents = len(self.offsets) - 1
        self.vectors = len(self.codes)
        rows = arrays if "longest_row" in arrays else passage_rows(arrays)
        self.row_offsets = rows.get("row_offsets", self.offsets)  # i64 [rows + 1], into codes
        self.first_rows = rows.get("first_rows")  # i64 [documents + 1]; None if each has one row
        self.longest_row = int(rows["longest_row"][0])
        self.id_strings = Strings(arrays, "ids")
        self._given = arrays["given"].data if "given" in arrays else None
        self._text = Strings(arrays, "text") if "text" in arrays else None
        self._metadata = Strings(arrays, "metadata") if "metadata" in arrays else None

    @cached_property
    def id_order(self) -> "IdOrder":
        from latefleet.index.derived.id_order import IdOrder  # brings in numba

        return IdOrder(self.arrays)

    @cached_property
    def metadata_index(self) -> "MetadataIndex":
        from latefleet.index.metadata.matching import MetadataIndex

        return MetadataIndex(self.arrays)

    def find(self, ids: "Sequence[str] | PackedIds") -> np.ndarray:
        """int64: each id's position, or -1. It finds deleted documents too."""
        return self.id_order.find(ids)

    def first_row(self, position: int) -> int:
        return position if self.first_rows is None else int(self.first_rows[position])

    def is_given(self, position: int) -> bool:
        """Whether a document's vectors came from the caller, rather than from its text."""
        return self._text is None if self._given is None else bool(self._given[position])

    def ragged(self, column: str, offsets: str, position: int) -> np.ndarray | None:
        """A document's part of an optional column."""
        if (bounds := self.arrays.get(offsets)) is None:
            return None
        return self.arrays[column][bounds[position] : bounds[position + 1]]

    def span(self, position: int, row: int) -> tuple[int, int] | None:
        """The code points of the text that a row covers, if its document lists passages."""
        if self.first_rows is None:
            return None
        listed = self.ragged("passages", "passage_offsets", position)
        if listed is None or not len(listed):
            return None
        _, start, end = listed[row - self.first_rows[position]].tolist()
        return start, end

    def ids(self, start: int, stop: int) -> list[str]:
        return self.id_strings.between(start, stop)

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


def pack_documents(
    documents: Sequence[Document],
    lengths: Iterable[int],
    passages: Sequence[np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """The arrays that describe `documents`, which have `lengths` vectors each."""
    arrays = {"offsets": _offsets(lengths)} | pack_fields(map(stored_fields, documents))
    return arrays | pack_passages([NO_PASSAGES] * len(documents) if passages is None else passages)


def pack_passages(passages: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Takes int32 [n, 3] for each document: a passage's vectors, and its start and end in the text.

    A document of one passage has none listed.
    """
    listed = np.concatenate([NO_PASSAGES, *filter(len, passages)], dtype=np.int32)
    return {"passages": listed, "passage_offsets": _offsets(map(len, passages))}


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
