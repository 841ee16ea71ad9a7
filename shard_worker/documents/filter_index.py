"""Which of a segment's documents pass a filter. A field is indexed when it is first filtered on."""

import json
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from latefleet.api.filters import (
    CODE,
    SEPARATED,
    TEXT_KINDS,
    TYPE_NAMES,
    UNDATED,
    WORDS,
    AnyOf,
    Between,
    Condition,
    Exists,
    Joined,
    Not,
)
from latefleet.api.literals import (
    Period,
    has_separators,
    read_boolean,
    read_code,
    read_month,
    read_number,
    read_period,
)
from latefleet.api.metadata import values_at

if TYPE_CHECKING:
    from latefleet.index.segment import Segment

_MAX_INDEXED_FIELDS = 64  # of one segment
_CHUNK = 1024  # documents parsed in one call; it holds the GIL, so it must be short
_TYPES = dict.fromkeys([*TYPE_NAMES.values(), SEPARATED, *TEXT_KINDS])
_BITS = {name: 1 << at for at, name in enumerate(_TYPES)}
_indexing = threading.Lock()


class _Postings:
    """The documents that have each value of one type, in the order of the values."""

    def __init__(self, by_value: Mapping[Any, list[int]]) -> None:
        self._values = sorted(by_value)  # Python compares integers and floats exactly
        lists = [by_value[value] for value in self._values]
        self._starts = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        self.rows = np.fromiter(chain.from_iterable(lists), np.uint16)

    def between(self, low: Any, high: Any, with_low: bool, with_high: bool) -> np.ndarray:
        if isinstance(low, Period):
            low = low.first if with_low else low.last
        if isinstance(high, Period):
            high = high.last if with_high else high.first
        values = self._values
        first = 0 if low is None else (bisect_left if with_low else bisect_right)(values, low)
        last = len(values)
        if high is not None:
            last = (bisect_right if with_high else bisect_left)(values, high)
        return self.rows[self._starts[first] : self._starts[last]]


class FieldIndex:
    """One metadata field of one segment, with postings for each type of value."""

    def __init__(self, documents: int, values: list[tuple[int, Any]]) -> None:
        """`values` pairs a document's row in the segment with its value of the field."""
        self.exists = np.zeros(documents, bool)
        # An empty cell of a CSV file is stored as empty text.
        self.exists[[row for row, value in values if value not in (None, "")]] = True
        lists: dict[str, dict[Any, list[int]]] = {n: defaultdict(list) for n in (*_BITS, "month")}
        last = None
        for row, value in values:
            if isinstance(value, list) or row == last:  # as on a path through a list
                lists["list"][0].append(row)
            last = row
            for item in value if isinstance(value, list) and value else (value,):
                # Older indexes may hold NaN, which has no place in an order.
                name = TYPE_NAMES[type(item)] if item == item else "null"
                lists[name][0 if name in ("object", "list", "null") else item].append(row)
        for text, rows in lists["text"].items():
            text, period, code = text.strip(), None, None
            if (number := read_number(text)) is not None:
                lists["number"][number] += rows
            elif period := read_period(text):
                lists["timestamp"][period.first] += rows
            elif (code := read_code(text)) is not None:
                lists[CODE][code] += rows
            elif (boolean := read_boolean(text)) is not None:
                lists["boolean"][boolean] += rows
            elif has_separators(text):
                lists[SEPARATED][0] += rows
            if len(text) <= len("2025-03") and (period := read_month(text)):
                lists["month"][period.first] += rows
            if text and not period:
                lists[UNDATED][0] += rows
                if number is None and code is None:
                    lists[WORDS][0] += rows
        self.postings = {name: _Postings(by_value) for name, by_value in lists.items()}
        self._types = np.zeros(documents, np.uint16)
        for name, postings in self.postings.items():
            self._types[postings.rows] |= _BITS.get(name, _BITS["timestamp"])

    def types(self, start: int, live: np.ndarray) -> set[str]:
        """The types of value among the live documents. `live` is a mask from row `start` on."""
        bits = np.bitwise_or.reduce(self._types[start : start + len(live)] * live)
        return {name for name, bit in _BITS.items() if bits & bit}


def field_indexes(segment: "Segment", fields: Collection[str]) -> dict[str, FieldIndex]:
    if (indexed := segment.columns).keys() >= set(fields):
        return indexed
    with _indexing:
        indexed = segment.columns
        if missing := [field for field in fields if field not in indexed]:
            kept = [*list(indexed)[-_MAX_INDEXED_FIELDS:], *indexed.keys() & fields]
            segment.columns = {name: indexed[name] for name in kept} | _index(segment, missing)
        return segment.columns


def matches(condition: Condition, columns: Mapping[str, FieldIndex]) -> np.ndarray:
    """Which documents pass, as a new bool [documents] that the caller may change."""
    match condition:
        case Joined(needs_all, (first, *others)):
            mask = matches(first, columns)
            for operand in others:
                (np.logical_and if needs_all else np.logical_or)(
                    mask, matches(operand, columns), mask
                )
            return mask
        case Not(operand):
            return ~matches(operand, columns)
        case Exists(field):
            return columns[field].exists.copy()
    assert isinstance(condition, AnyOf | Between)
    field_index = columns[condition.field]
    mask = np.zeros(len(field_index.exists), bool)
    if isinstance(condition, AnyOf):
        for value in chain(*condition.by_type.values()):
            mask[
                field_index.postings[TYPE_NAMES[type(value)]].between(value, value, True, True)
            ] = True
    else:
        for name, low, high in condition.ends:
            mask[field_index.postings[name].between(low, high, *condition[2:])] = True
    return mask


def _index(segment: "Segment", fields: list[str]) -> dict[str, FieldIndex]:
    found: dict[str, list[tuple[int, Any]]] = {field: [] for field in fields}
    texts = segment.metadata()
    for start in range(0, len(texts), _CHUNK):
        chunk = ",".join(text or "{}" for text in texts[start : start + _CHUNK])
        objects = json.loads(f"[{chunk}]")
        for field, values in found.items():
            if "." in field:
                nested = enumerate(objects, start)
                values += [(at, value) for at, each in nested for value in values_at(each, field)]
            else:
                values += [(at, e[field]) for at, e in enumerate(objects, start) if field in e]
    return {field: FieldIndex(segment.documents, values) for field, values in found.items()}
