"""Reads the text in a column as the type that a user has named for it."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isfinite
from typing import Any

from latefleet.api.errors import InvalidArgument
from latefleet.api.literals import read_code, read_number
from latefleet.corpus.columns import Column, excerpt
from latefleet.corpus.json_rows import decode

_NAMED_TYPE = re.compile(r"(.+?)\s*=\s*(number|boolean|json|list)(?:(?<=list):(.+))?", re.DOTALL)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_QUOTED_ITEM = r"""\s*(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*"""
_PYTHON_LIST = re.compile(rf"\[{_QUOTED_ITEM}(?:,{_QUOTED_ITEM})*+\]")  # as pandas writes one


class ColumnType:
    def __init__(self, given: str) -> None:
        """`given` is NAME=TYPE."""
        if not (found := _NAMED_TYPE.fullmatch(given)):
            raise InvalidArgument(
                "--column-type takes NAME=TYPE, where the type is number, boolean, json, list, or "
                f"list with its separator, such as 'tags=list:;'. It is {excerpt(given)}"
            )
        self.column = Column(found[1], chosen=found[1])
        readers: dict[str, Callable[[str], Any]] = {
            "number": _number,
            "boolean": _boolean,
            "json": _json,
            "list": partial(_list, separator=found[3]),
        }
        self._read, self._is_list = readers[found[2]], found[2] == "list"

    def convert(self, fields: dict[str, Any], is_required: bool) -> None:
        """Replaces the column's text in a row. A value that has a type already is kept."""
        names = self.column.matches(fields)
        if is_required and not names:
            raise InvalidArgument(
                f"--column-type names {excerpt(self.column.name)}, but the columns are "
                f"{excerpt(list(fields), 200)}"
            )
        for name in names:
            if isinstance(text := fields[name], str):
                try:
                    is_filled = text.strip() or self._is_list
                    fields[name] = self._read(text.strip()) if is_filled else None
                except ValueError as error:
                    raise ValueError(f"{excerpt(name)} holds {excerpt(text)}, {error}") from None


def _number(text: str) -> float | None:
    if text.lower() == "nan":  # a missing value, as in JSON and Parquet
        return None
    number = read_number(text) if (code := read_code(text)) is None else code
    if number is None or not isfinite(number):
        raise ValueError("which is not a number such as 1234.5; correct it, or leave it empty")
    return number


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"which is none of {', '.join(_BOOLEANS)}; correct it, or leave it empty")
    return _BOOLEANS[text.lower()]


def _json(text: str) -> Any:
    try:
        return decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"which is not JSON ({error})") from None


def _list(text: str, separator: str | None) -> list[Any]:
    if separator is None and text.startswith("["):
        with suppress(ValueError):
            return _json(text)
        with suppress(SyntaxError, ValueError):
            if _PYTHON_LIST.fullmatch(text):
                return ast.literal_eval(text)
        raise ValueError('which is not a list such as ["a", "b"]; write it so, or as a, b')
    if separator is None and (other := re.search("[;|]", text)):
        raise ValueError(f"which has two readings; name its separator, as in list:{other[0]}")
    return [item for item in map(str.strip, text.split(separator or ",")) if item]
