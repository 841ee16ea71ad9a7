"""Prints notes, JSON and tables, with any terminal control characters escaped."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

# Control characters but newline and tab, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(report: Any) -> None:
    print(json.dumps(report), flush=True)


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """Aligns columns: those that hold a number to the right, the others to the left."""
    columns = []
    for values in zip(*rows, strict=True):
        cells = [_cell(value) for value in values]
        width = max(map(len, cells))
        numeric = any(type(value) in (int, float) for value in values)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    for row in zip(*columns, strict=True):
        print("  ".join(row).rstrip())


def _cell(value: Any) -> str:
    if type(value) is float:
        return f"{value:.3f}"
    if type(value) is int:
        return f"{value:,}"
    return re.sub("[\n\t]", " ", printable(str(value)))
