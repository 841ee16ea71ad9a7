"""The lines of a UTF-8 file, plain or gzipped, or of a byte range of it."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NoReturn

from latefleet.api.errors import InvalidArgument
from latefleet.api.writes import MAX_TEXT_CHARACTERS
from latefleet.corpus.files import File

MAX_ROW_CHARACTERS = MAX_TEXT_CHARACTERS
_UNDECODED = re.compile("[\udc80-\udcff]")


class BadRow(InvalidArgument):
    """A fault at one line of a text file, or one row of a Parquet file."""

    def __init__(self, path: File, line: int, cause: str) -> None:
        super().__init__(path, line, cause)  # all three, so that it survives pickling
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        return f"{describe_line(self.path, self.line)}: {self.cause}"


def describe_line(path: File, line: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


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


def unchecked_lines(path: File, scan: Scan) -> Iterator[tuple[int, str]]:
    """Bad bytes are escaped, which leaves the error to the row that has them."""
    try:
        with path.open("rb") as stored:
            left = _seek_to_start(stored, scan)
            binary: Any = gzip.open(stored) if path.suffix.lower() == ".gz" else stored  # noqa: SIM115
            file = io.TextIOWrapper(binary, "utf-8", "surrogateescape", newline="")
            line = "\n"
            while left is None or left > 0 or not line.endswith("\n"):
                if not (line := file.readline(MAX_ROW_CHARACTERS + 1)):
                    return
                scan.lines += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    check_encoding(path, scan.lines, line)
                    raise BadRow(path, scan.lines, too_long("the line"))
                if left is not None:
                    left -= len(line.encode(errors="surrogateescape"))
                # Joining files leaves a byte-order mark at the start of each.
                yield scan.lines, line.removeprefix("\ufeff")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidArgument(f"{path} is not a complete gzip file: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def _seek_to_start(file: IO[bytes], scan: Scan) -> int | None:
    """Seeks to the first line that starts in the range. Returns the bytes left in the range."""
    if scan.stop is None:
        return None
    if scan.start:
        file.seek(scan.start - 1)
        file.readline(scan.stop - scan.start + 1)
    return scan.stop - file.tell()


def too_long(subject: str) -> str:
    return f"{subject} passes the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
