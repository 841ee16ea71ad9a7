"""Which of a segment's documents pass a filter. A field is indexed when it is first filtered on."""

import json
import re
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from latefleet.filters import AnyOf, Between, Condition, Exists, Joined, Not, Value

if TYPE_CHECKING:
    from latefleet.index.segment import Segment

_MOST_COLUMNS = 64  # of one segment
_CHUNK = 1024  # documents parsed at once, which holds the GIL
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_indexing = threading.Lock()


class _Postings:
    """The documents that have each value of one type, in the order of the values."""

    def __init__(self, by_value: Mapping[Any, list[int]]) -> None:
        self._values = sorted(by_value)  # Python compares integers and floats exactly
        lists = [by_value[value] for value in self._values]
        self._starts = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        self._positions = np.fromiter(chain.from_iterable(lists), np.uint16)

    def between(self, low: Any, high: Any, with_low: bool, with_high: bool) -> np.ndarray:
        values = self._values
        first = 0 if low is None else (bisect_left if with_low else bisect_right)(values, low)
        last = len(values)
        if high is not None:
            last = (bisect_right if with_high else bisect_left)(values, high)
        return self._positions[self._starts[first] : self._starts[last]]


class Column:
    def __init__(self, documents: int, values: list[tuple[int, Any]]) -> None:
        """`values` has the position and the value of each document that has the field."""
        self.has_key, self.exists = np.zeros((2, documents), bool)
        self.has_key[[position for position, _ in values]] = True
        self.exists[[position for position, value in values if value is not None]] = True
        lists: dict[type, dict[Any, list[int]]] = {k: defaultdict(list) for k in (str, bool, float)}
        for position, value in values:
            for item in value if isinstance(value, list) else (value,):
                if isinstance(item, str | int | float):
                    lists[_kind(item)][item].append(position)
        for text, positions in lists[str].items():  # a CSV file has only text
            if _NUMBER.fullmatch(text):
                lists[float][json.loads(text)] += positions
        self.postings = {kind: _Postings(by_value) for kind, by_value in lists.items()}


def columns_of(segment: "Segment", fields: Collection[str]) -> dict[str, Column]:
    if not segment.columns.keys() >= set(fields):
        with _indexing:
            held = segment.columns
            if missing := [field for field in fields if field not in held]:
                kept = [*list(held)[-_MOST_COLUMNS:], *held.keys() & fields]
                segment.columns = {name: held[name] for name in kept} | _index(segment, missing)
            return segment.columns
    return held if (held := segment.columns).keys() >= set(fields) else columns_of(segment, fields)


def matches(condition: Condition, columns: Mapping[str, Column]) -> np.ndarray:
    """A new bool [documents]."""
    match condition:
        case Joined(needs_all, (first, *others)):
            mask = matches(first, columns)
            for part in others:
                (np.logical_and if needs_all else np.logical_or)(mask, matches(part, columns), mask)
            return mask
        case Not(part):
            return ~matches(part, columns)
        case Exists(field):
            return columns[field].exists.copy()
    assert isinstance(condition, AnyOf | Between)
    column = columns[condition.field]
    mask = np.zeros(len(column.exists), bool)
    if isinstance(condition, AnyOf):
        for value in condition.values:
            mask[column.postings[_kind(value)].between(value, value, True, True)] = True
    else:
        bound = condition.high if condition.low is None else condition.low
        mask[column.postings[_kind(bound)].between(*condition[1:])] = True
    return mask


def _kind(value: Value | None) -> type:
    return float if type(value) is int else type(value)


def _index(segment: "Segment", fields: list[str]) -> dict[str, Column]:
    found: dict[str, list[tuple[int, Any]]] = {field: [] for field in fields}
    texts = segment.metadata()
    for start in range(0, len(texts), _CHUNK):
        objects = json.loads(
            f"[{','.join(text or '{}' for text in texts[start : start + _CHUNK])}]"
        )
        for field, values in found.items():
            if "." in field:
                nested = enumerate(objects, start)
                values += [(at, value) for at, each in nested for value in _values_at(each, field)]
            else:
                values += [(at, e[field]) for at, e in enumerate(objects, start) if field in e]
    return {field: Column(segment.documents, values) for field, values in found.items()}


def _values_at(value: Any, path: str) -> Iterator[Any]:
    """A key may itself hold dots, and a path goes through lists of objects."""
    if isinstance(value, list):
        yield from (found for item in value for found in _values_at(item, path))
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key == path:
                yield inner
            elif path.startswith(f"{key}."):
                yield from _values_at(inner, path[len(key) + 1 :])
