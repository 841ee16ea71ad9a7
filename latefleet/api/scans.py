"""A scan: every document that passes a filter, read a page at a time from one generation."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self, TypedDict

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter
from latefleet.api.requests import check_ids
from latefleet.api.results import Document
from latefleet.api.settings import check_count, check_flag, check_number
from latefleet.api.specs import FieldSelection, search_spec

PAGE_DOCUMENTS, MAX_PAGE_DOCUMENTS = 1_000, 10_000
PAGE_BYTES = 3 * 2**20  # so that a page fits gRPC's default limit on a message
KEEP_SECONDS, MAX_KEEP_SECONDS = 600, 3_600
_CURSOR = re.compile(r"([0-9]{1,19})-([0-9a-f]{1,16})-([0-9a-f]{1,16})-((?:[0-9a-f]{2})*)")


class Cursor(NamedTuple):
    """A place in a scan. It means the same on every coordinator, and in any layout."""

    generation: int
    checksum: int  # the manifest's, since a restored index reuses generation numbers
    scan: int  # random; it tells apart the scans of one generation
    after: str  # the last id that was read

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            generation, checksum, scan, after = _CURSOR.fullmatch(text).groups()  # type: ignore
            return cls(
                int(generation), int(checksum, 16), int(scan, 16), bytes.fromhex(after).decode()
            )
        except (AttributeError, TypeError, ValueError):
            raise InvalidArgument(f"{text!r:.60} is not a cursor that a scan gave") from None

    def __str__(self) -> str:
        return f"{self.generation}-{self.checksum:x}-{self.scan:x}-{self.after.encode().hex()}"


class ScanOptions(TypedDict, total=False):
    fields: Iterable[str] | None
    vectors: bool | Literal["given"]
    cursor: str | None
    after: str
    page_size: int
    keep_seconds: float
    min_generation: int


class ScanSpec(NamedTuple):
    filter: Filter | None
    selection: FieldSelection
    cursor: Cursor | None  # None begins a scan
    after: str
    page_size: int
    keep_seconds: float
    min_generation: int

    @property
    def least_generation(self) -> int:
        return self.cursor.generation if self.cursor else self.min_generation


class Page(NamedTuple):
    documents: list[Document]
    cursor: Cursor  # the place after them
    done: bool


def scan_spec(
    filter: Mapping[str, Any] | Filter | None,
    fields: Iterable[str] | None = None,
    vectors: bool | Literal["given"] = False,
    cursor: str | None = None,
    after: str = "",
    page_size: int = PAGE_DOCUMENTS,
    keep_seconds: float = KEEP_SECONDS,
    min_generation: int = 0,
) -> ScanSpec:
    like = search_spec(1, filter=filter, fields=fields, min_generation=min_generation)
    if "passage" in (like.fields or ()):
        raise InvalidArgument("only a search has a best passage; scan the field text instead")
    only_given = vectors == "given"
    has_vectors = only_given or check_flag("vectors", vectors)  # type: ignore[arg-type]
    return ScanSpec(
        like.scope.filter,
        FieldSelection(like.fields, has_vectors, only_given=only_given),
        Cursor.parse(cursor) if cursor else None,
        check_ids([after])[0],
        check_count("the size of a page", page_size, MAX_PAGE_DOCUMENTS),
        check_number("keep_seconds", keep_seconds, 0, MAX_KEEP_SECONDS),
        like.min_generation,
    )


class _Progress:
    def __init__(self, spec: ScanSpec) -> None:
        self._spec, self._done = spec, False
        self._unread: Iterator[Document] = iter(())
        self._after = spec.cursor.after if spec.cursor else spec.after

    @property
    def generation(self) -> int | None:
        return self._spec.cursor and self._spec.cursor.generation

    @property
    def cursor(self) -> str | None:
        """Give it to a new scan with the same filter, to go on after the last document read."""
        return self._spec.cursor and str(self._spec.cursor._replace(after=self._after))

    def _turn_to(self, page: Page) -> None:
        self._unread, self._done = iter(page.documents), page.done
        self._spec = self._spec._replace(cursor=page.cursor)


class Scan(_Progress):
    """An iterator of documents, in the order of their ids. After an error it can be read again."""

    def __init__(self, spec: ScanSpec, read: Callable[[ScanSpec], Page]) -> None:
        super().__init__(spec)
        self._read = read
        self._turn_to(read(spec))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Document:
        while (document := next(self._unread, None)) is None:
            if self._done:
                raise StopIteration
            self._turn_to(self._read(self._spec))
        self._after = document.id
        return document


class AsyncScan(_Progress):
    """`Scan`, for `async for`. It begins when it is first read."""

    def __init__(self, spec: ScanSpec, read: Callable[[ScanSpec], Awaitable[Page]]) -> None:
        super().__init__(spec)
        self._read = read

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Document:
        while (document := next(self._unread, None)) is None:
            if self._done:
                raise StopAsyncIteration
            self._turn_to(await self._read(self._spec))
        self._after = document.id
        return document
