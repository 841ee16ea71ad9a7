"""The lines of a UTF-8 file, plain or gzipped, or of a byte range of it."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, NoReturn

from latefleet.api.errors import InvalidArgument
from latefleet.api.writes import MAX_TEXT_CHARACTERS
from latefleet.corpus.files import File, Stamp, format_of, known_stamp

MAX_ROW_CHARACTERS = MAX_TEXT_CHARACTERS
_PEEKED_CHARACTERS = 4096
_UNDECODED = re.compile("[\udc80-\udcff]")


class BadRow(InvalidArgument):
    """A fault at one line of a text file, row of a Parquet file, or item of a JSON array."""

    def __init__(self, path: File, line: int, cause: str) -> None:
        super().__init__(path, line, cause)  # all three, so that it survives pickling
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        return f"{describe_line(self.path, self.line)}: {self.cause}"


def describe_line(path: File, line: int) -> str:
    unit = "row" if path.suffix.lower() == ".parquet" else "line"
    with suppress(OSError, InvalidArgument):  # the file may be gone
        if format_of(path) == ".json" and _was_json_array(path, known_stamp(path)):
            unit = "item"
    return f"{path}, {unit} {line}"


@lru_cache(maxsize=16)
def _was_json_array(path: File, stamp: Stamp) -> bool:
    return is_json_array(path)


def refuse(row: BadRow) -> NoReturn:
    raise row from None


@dataclass(slots=True)
class Scan:
    """One pass over a file, or its bytes `start` to `stop`. Adjacent ranges share no row.

    `reject` gets a bad row that can be left out. A fault that puts later rows in doubt is raised.
    """

    reject: Callable[[BadRow], None] = refuse
    start: int = 0
    stop: int | None = None
    lines: int = 0  # read so far; they are numbered from the start of the range


def read_lines(path: File) -> Iterator[tuple[int, str]]:
    """Yield each line with its number and its ending. Only LF, CRLF and CR end a line."""
    for number, line in unchecked_lines(path, Scan()):
        check_encoding(path, number, line)
        yield number, line


def check_encoding(path: File, number: int, text: str) -> None:
    if not text.isascii() and _UNDECODED.search(text):
        raise BadRow(path, number, "this is not UTF-8 text; save the file as UTF-8")
    if "\0" in text:
        cause = "there is a NUL byte; remove it or, if this is UTF-16, save it as UTF-8"
        raise BadRow(path, number, cause)


def unchecked_lines(
    path: File, scan: Scan, limit: int = MAX_ROW_CHARACTERS
) -> Iterator[tuple[int, str]]:
    with open_text(path, scan) as (file, left):
        line = "\n"
        while left is None or left > 0 or not line.endswith("\n"):
            if not (line := file.readline(limit + 1)):
                return
            scan.lines += 1
            if len(line) > limit:
                check_encoding(path, scan.lines, line)
                raise BadRow(path, scan.lines, too_long("the line", limit))
            if left is not None:
                left -= len(line.encode(errors="surrogateescape"))
            # Joining files leaves a byte-order mark at the start of each.
            yield scan.lines, line.removeprefix("\ufeff")


@contextmanager
def open_text(path: File, scan: Scan) -> Iterator[tuple[IO[str], int | None]]:
    """The file at the first line of a range, and the bytes left in the range.

    Bad bytes are escaped, which leaves the error to the row that has them.
    """
    try:
        with path.open("rb") as stored:
            left = _seek_to_start(stored, scan)
            binary: Any = gzip.open(stored) if path.suffix.lower() == ".gz" else stored  # noqa: SIM115
            yield io.TextIOWrapper(binary, "utf-8", "surrogateescape", newline=""), left
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidArgument(f"{path} is not a complete gzip file: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def is_json_array(path: File) -> bool:
    if format_of(path) != ".json":
        return False
    with open_text(path, Scan()) as (file, _):
        return file.read(_PEEKED_CHARACTERS).lstrip("\ufeff \t\r\n").startswith("[")


def _seek_to_start(file: IO[bytes], scan: Scan) -> int | None:
    """Seeks to the first line that starts in the range. Returns the bytes left in the range."""
    if scan.stop is None:
        return None
    if scan.start:
        file.seek(scan.start - 1)
        file.readline(scan.stop - scan.start + 1)
    return scan.stop - file.tell()


def too_long(subject: str, limit: int = MAX_ROW_CHARACTERS) -> str:
    return f"{subject} passes the limit of {limit:,} characters; split it"
