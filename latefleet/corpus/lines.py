"""The lines of a UTF-8 file, plain or gzipped."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from latefleet.errors import InvalidArgument

MAX_ROW_CHARACTERS = 2**24
_UNDECODED = re.compile("[\udc80-\udcff]")


class BadRow(InvalidArgument):
    """A fault at one line of a text file, or one row of a Parquet file."""

    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(path, line, cause)  # all three, so that it survives pickling
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        unit = "row" if self.path.suffix.lower() == ".parquet" else "line"
        return f"{self.path}, {unit} {self.line}: {self.cause}"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number and its ending. Only LF, CRLF and CR end a line."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number = 0
    try:
        # Escaping bad bytes defers the error from the decoder's buffer to the line that has them.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if not line.isascii() and _UNDECODED.search(line):
                    raise BadRow(path, number, "this is not UTF-8 text; save the file as UTF-8")
                if "\0" in line:
                    cause = "there is a NUL byte; remove it or, if this is UTF-16, save it as UTF-8"
                    raise BadRow(path, number, cause)
                if len(line) > MAX_ROW_CHARACTERS:
                    raise BadRow(path, number, too_long("the line"))
                # Joining files leaves a byte-order mark at the start of each.
                yield number, line.removeprefix("\ufeff")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidArgument(f"{path} is not a complete gzip file: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def too_long(subject: str) -> str:
    return f"{subject} passes the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
