"""Rows of JSON files: one object a line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from latefleet.corpus.columns import Fields, Schema, excerpt
from latefleet.corpus.files import File
from latefleet.corpus.lines import (
    BadRow,
    Scan,
    check_encoding,
    is_json_array,
    open_text,
    too_long,
    unchecked_lines,
)

MAX_JSON_CHARACTERS = 2**28  # of a row, whose vectors may take far more room than any text
_READ_CHARACTERS = 2**20
_LONGEST_TOKEN = len("-Infinity")  # a fault this near the end of a block may be only the cut
_FILLED = re.compile(r"[^ \t\r\n\ufeff]")
_LINES_ADVICE = "write one JSON object a line, or one array of them in a file named .json"
_ARRAY_ADVICE = "the file must be one array of objects"
_find_end = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {excerpt(name)} appears twice; keep one")
        fields[name] = value
    return fields


# Python writes a missing value as NaN, which JSON lacks.
decode = json.JSONDecoder(object_pairs_hook=distinct_keys, parse_constant=lambda _: None).decode


def read_json(path: File, schema: Schema, scan: Scan) -> Fields:
    if is_json_array(path):  # it cannot be entered midway, so its first range has every row
        texts, advice = () if scan.start else _items(path, scan), _ARRAY_ADVICE
    else:
        texts, advice = unchecked_lines(path, scan, MAX_JSON_CHARACTERS), _LINES_ADVICE
    for number, text in texts:
        try:
            if text.strip():
                yield number, _row(path, number, text, advice)
        except BadRow as row:
            scan.reject(row)


def _row(path: File, number: int, text: str, advice: str) -> dict[str, Any]:
    check_encoding(path, number, text)
    try:
        value = decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}, column {error.colno}); {advice}"
        raise BadRow(path, number, cause) from None
    except UnicodeEncodeError:
        cause = "a \\u escape is half of a surrogate pair; complete or remove it"
        raise BadRow(path, number, cause) from None
    except (ValueError, RecursionError) as error:
        raise BadRow(path, number, str(error)) from None
    if not isinstance(value, dict):
        raise BadRow(path, number, f"not a JSON object; {advice}")
    return value


def _items(path: File, scan: Scan) -> Iterator[tuple[int, str]]:
    """The number and the text of each item of an array, holding little more than one at a time."""
    text, at = "", 0

    def fault(cause: str) -> BadRow:
        return BadRow(path, scan.lines + 1, f"not JSON ({cause}); {_ARRAY_ADVICE}")

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_JSON_CHARACTERS:
            raise BadRow(path, scan.lines + 1, too_long("the item", MAX_JSON_CHARACTERS))
        more = file.read(max(_READ_CHARACTERS, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    def next_character() -> str:
        nonlocal at
        while not (found := _FILLED.search(text, at)):
            at = len(text)
            if not read_more():
                return ""
        at = found.start()
        return found[0]

    def end_of_item() -> int:
        while True:
            try:
                size = _find_end(text, at)[1] - at
                if len(text) - at - size > _LONGEST_TOKEN or not read_more():
                    return at + size
            except json.JSONDecodeError as error:
                is_cut = len(text) - error.pos <= _LONGEST_TOKEN or "Unterminated" in error.msg
                if not (is_cut and read_more()):
                    raise fault(error.msg) from None
            except RecursionError:
                raise fault("it nests too deeply") from None

    with open_text(path, Scan()) as (file, _):
        mark = next_character()
        while mark != "]":
            at += 1
            if next_character() == "]" and mark == "[":
                break
            end = end_of_item()
            scan.lines += 1
            yield scan.lines, text[at:end]
            at = end
            if (mark := next_character()) not in (",", "]"):
                raise fault("a comma is missing before it" if mark else "the array is not closed")
        at += 1
        if next_character():
            raise fault("more follows the end of the array")
