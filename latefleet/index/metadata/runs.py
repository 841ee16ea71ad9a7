"""Indexes a run of documents in memory.

A posting is a *node*: a document's position or, from the number of documents on, an object that is
nested in one. A value is listed under the innermost node around it, and an object under itself.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, count, pairwise, repeat
from operator import not_
from typing import Any, NamedTuple

import numpy as np

from latefleet.api.literals import (
    has_separators,
    is_usual_timestamp,
    may_spell,
    read_boolean,
    read_code,
    read_instants,
    read_month,
    read_number,
    read_period,
)
from latefleet.index.metadata.terms import (
    Kind,
    boolean_key,
    column_key,
    field_key,
    instant_key,
    number_key,
    text_keys,
    utf8,
)

_PARSED_AT_ONCE = 256  # documents: few, to free the GIL soon and spare the garbage collector


class Run(NamedTuple):
    terms: np.ndarray  # u8, sorted and end to end
    term_offsets: np.ndarray  # i64 [terms + 1]
    postings: np.ndarray  # u32 nodes
    posting_offsets: np.ndarray  # i64 [terms + 1]
    objects: np.ndarray  # u32 [nested objects, 2]: the node around it, and its path's parts


def index_run(metadata: np.ndarray, offsets: np.ndarray, first: int, first_object: int) -> Run:
    """The documents are the nodes from `first` on, and their objects from `first_object` on."""
    found, stored = _Entries(first_object), metadata.data
    for start in range(0, len(offsets) - 1, _PARSED_AT_ONCE):
        bounds = pairwise(offsets[start : start + _PARSED_AT_ONCE + 1].tolist())
        parsed = json.loads(b"[%b]" % b",".join([stored[a:b] or b"{}" for a, b in bounds]))
        found.add_documents(parsed, first + start)
    return found.sorted()


class _Entries:
    def __init__(self, first_object: int) -> None:
        self._first_object = first_object
        self._parents: list[int] = []
        self._depths: list[int] = []
        self._documents: dict[int, int] = {}  # of the nested objects
        # By depth and field, the values and their nodes. By column, the keys and their nodes.
        self._fields: dict[int, dict[bytes, tuple[list[Any], list[int]]]] = {}
        self._columns: dict[bytes, tuple[list[bytes], list[int]]] = defaultdict(_pair)

    def add_documents(self, parsed: list[dict[str, Any]], first: int) -> None:
        self._add_members(b"", 0, parsed, range(first, first + len(parsed)))
        while self._fields:  # outer fields first, so that each has all its values in its turn
            for field, (values, nodes) in self._fields.pop(depth := min(self._fields)).items():
                if depth > 1:
                    self._add_repeats(field, nodes)
                self._add_values(field, depth, values, nodes)
        self._documents.clear()

    def _add_members(
        self, prefix: bytes, depth: int, objects: list[dict[str, Any]], nodes: Iterable[int]
    ) -> None:
        members: dict[str, tuple[list[Any], list[int]]] = defaultdict(_pair)
        for node, each in zip(nodes, objects, strict=True):
            for name, value in each.items():
                values, holders = members[name]
                values.append(value)
                holders.append(node)
        for name, (values, holders) in members.items():
            level = self._fields.setdefault(depth + name.count(".") + 1, defaultdict(_pair))
            field = level[field_key(prefix + utf8(name))]
            field[0].extend(values)
            field[1].extend(holders)

    def sorted(self) -> Run:
        terms, lengths, numbers, postings = [], [0], list[int](), list[int]()
        for column in sorted(self._columns):
            keys, nodes = self._columns.pop(column)
            distinct = sorted(ranks := dict.fromkeys(keys, 0))
            ranks.update(zip(distinct, count(len(lengths) - 1)))
            numbers += map(ranks.__getitem__, keys)
            postings += nodes
            terms.append(column + column.join(distinct))
            lengths += map(len(column).__add__, map(len, distinct))
        entries = np.sort(np.array(numbers, np.int64) << 32 | np.array(postings, np.int64))
        entries = entries[np.diff(entries, prepend=-1) != 0]
        return Run(
            np.frombuffer(b"".join(terms), np.uint8),
            np.cumsum(lengths, dtype=np.int64),
            entries.astype(np.uint32),
            np.searchsorted(entries, np.arange(len(lengths)) << 32),
            np.array([self._parents, self._depths], np.uint32).T.copy(),
        )

    def _add(
        self, field: bytes, kind: Kind, nodes: Sequence[int], keys: Iterable[bytes] | None = None
    ) -> None:
        if nodes:
            column = self._columns[column_key(field, kind)]
            column[0].extend(repeat(b"", len(nodes)) if keys is None else keys)
            column[1].extend(nodes)

    def _add_repeats(self, field: bytes, nodes: list[int]) -> None:
        documents = sorted(map(self._documents.get, nodes, nodes))
        self._add(field, Kind.REPEATED, [a for a, b in pairwise(documents) if a == b])

    def _add_values(self, field: bytes, depth: int, values: list[Any], nodes: list[int]) -> None:
        for kind, alike, holders in _by_type(values, nodes):
            if kind is not list:
                self._add_alike(field, depth, kind, alike, holders)
                continue
            self._add(field, Kind.LIST, holders)
            is_outermost = True
            while alike:  # a path goes through lists in lists, but no value there is compared
                items = list(chain.from_iterable(alike))
                holders = list(chain.from_iterable(map(repeat, holders, map(len, alike))))
                groups, alike = list(_by_type(items, holders)), []
                for item_kind, same, own in groups:
                    if item_kind is list:
                        alike, holders = same, own
                    elif is_outermost or item_kind is dict:
                        self._add_alike(field, depth, item_kind, same, own)
                is_outermost = False

    def _add_alike(
        self, field: bytes, depth: int, kind: type, values: list[Any], nodes: list[int]
    ) -> None:
        if kind is str:
            self._add_texts(field, values, nodes)
        elif kind is bool:
            self._add(field, Kind.BOOLEAN, nodes, map(boolean_key, values))
        elif kind is dict:
            first = self._first_object + len(self._parents)
            own = range(first, first + len(nodes))
            self._parents += nodes
            self._depths += [depth] * len(nodes)
            self._documents.update(zip(own, map(self._documents.get, nodes, nodes), strict=True))
            self._add(field, Kind.OBJECT, own)
            self._add_members(field + b".", depth, values, own)
        elif kind in (int, float):
            # Older indexes may hold NaN, which exists but has no place in an order.
            if undefined := [node for node, n in zip(nodes, values, strict=True) if n != n]:
                self._add(field, Kind.NULL, undefined, [b"NaN"] * len(undefined))
                nodes = [node for node, n in zip(nodes, values, strict=True) if n == n]
            keys = {n: number_key(n) for n in set(values) if n == n}
            self._add(field, Kind.NUMBER, nodes, filter(None, map(keys.get, values)))
        else:
            self._add(field, Kind.NULL, nodes)

    def _add_texts(self, field: bytes, texts: list[str], nodes: list[int]) -> None:
        if not any(map(may_spell, dict.fromkeys(texts))):
            return self._add(field, Kind.WORDS, nodes, text_keys(texts))
        with suppress(ValueError):
            is_usual = list(map(bool, map(is_usual_timestamp, texts)))
            usual, holders = list(compress(texts, is_usual)), list(compress(nodes, is_usual))
            self._add(field, Kind.TIMESTAMP, holders, map(instant_key, read_instants(usual)))
            self._add(field, Kind.OTHER_TEXT, holders, text_keys(usual))
            is_other = list(map(not_, is_usual))
            texts, nodes = list(compress(texts, is_other)), list(compress(nodes, is_other))
        readings = {text: _readings(text) for text in filter(may_spell, dict.fromkeys(texts))}
        columns: dict[Kind, tuple[list[bytes], list[int]]] = defaultdict(_pair)
        for text, key, node in zip(texts, text_keys(texts), nodes, strict=True):
            for kind, spelled in readings.get(text, _WORDS):
                own, holders = columns[kind]
                own.append(key if spelled is None else spelled)
                holders.append(node)
        for kind, (own, holders) in columns.items():
            self._add(field, kind, holders, own)


_Readings = tuple[tuple[Kind, bytes | None], ...]  # kinds and keys; None for the text's own key
_WORDS: _Readings = ((Kind.WORDS, None),)


def _readings(text: str) -> _Readings:
    if period := read_period(text := text.strip()):
        return (Kind.OTHER_TEXT, None), (Kind.TIMESTAMP, instant_key(period.first))
    kind = Kind.WORDS if text else Kind.OTHER_TEXT
    spelled: _Readings = ()
    if (number := read_number(text)) is not None:
        kind, spelled = Kind.NUMERAL, ((Kind.SPELLED_NUMBER, number_key(number)),)
    elif (code := read_code(text)) is not None:
        kind, spelled = Kind.NUMERAL, ((Kind.CODE, number_key(code)),)
    elif (boolean := read_boolean(text)) is not None:
        spelled = ((Kind.SPELLED_BOOLEAN, boolean_key(boolean)),)
    elif has_separators(text):
        spelled = ((Kind.SEPARATED, b""),)
    if len(text) <= len("2025-03") and (period := read_month(text)):
        return (Kind.OTHER_TEXT, None), (Kind.MONTH, instant_key(period.first)), *spelled
    return (kind, None), *spelled


def _by_type(values: list[Any], nodes: list[int]) -> Iterator[tuple[type, list[Any], list[int]]]:
    types = list(map(type, values))
    if len(distinct := dict.fromkeys(types)) == 1:
        yield types[0], values, nodes
        return
    for kind in distinct:
        chosen = [each is kind for each in types]
        yield kind, list(compress(values, chosen)), list(compress(nodes, chosen))


def _pair() -> tuple[list[Any], list[int]]:
    return [], []
