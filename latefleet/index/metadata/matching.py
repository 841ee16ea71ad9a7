"""Finds the documents of a segment that pass a filter."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from latefleet.api.filters import (
    CODE,
    SEPARATED,
    UNDATED,
    WORDS,
    AnyOf,
    Between,
    Condition,
    Exists,
    Filter,
    Item,
    Joined,
    Not,
    Value,
    none_of,
)
from latefleet.api.literals import Period
from latefleet.api.metadata import paths_in, values_at
from latefleet.index.derived import bitsets
from latefleet.index.metadata import kernels
from latefleet.index.metadata.indexing import ARRAYS, index_metadata
from latefleet.index.metadata.runs import Run
from latefleet.index.metadata.terms import (
    DIGEST_BYTES,
    MAX_TEXT_BYTES,
    Kind,
    boolean_key,
    column_key,
    field_key,
    instant_key,
    number_key,
    text_keys,
    utf8,
)

MAX_KNOWN_FIELDS = 100
_MAX_FIELD_CHARACTERS = 256
_SAMPLED_DOCUMENTS = 64
_MAX_CACHED_FIELDS = 256
_PROBED_POSTINGS = 2**15  # if none of these is live, a column's bitset is quicker

# Where each type of value is listed. The first kind of a number or boolean is not text.
_KINDS = {
    "text": (Kind.WORDS, Kind.NUMERAL, Kind.OTHER_TEXT),
    "number": (Kind.NUMBER, Kind.SPELLED_NUMBER),
    "boolean": (Kind.BOOLEAN, Kind.SPELLED_BOOLEAN),
    "timestamp": (Kind.TIMESTAMP,),
    "month": (Kind.MONTH,),
    CODE: (Kind.CODE,),
}
_TYPES = {name: kinds for name, kinds in _KINDS.items() if name != "month"} | {
    "timestamp": (Kind.TIMESTAMP, Kind.MONTH),
    "null": (Kind.NULL,),
    "list": (Kind.LIST, Kind.REPEATED),
    "object": (Kind.OBJECT,),
    SEPARATED: (Kind.SEPARATED,),
    UNDATED: (Kind.WORDS, Kind.NUMERAL),
    WORDS: (Kind.WORDS,),
}


class _Column(NamedTuple):
    """The terms of one field and kind."""

    first: int
    end: int
    shared_bytes: int


class MetadataIndex:
    """Thread-safe. In a bitset of the caller's, the document `start` is the bit `offset`."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` are a segment's. If they lack the index, it is made when first needed."""
        self._arrays, self._lock = arrays, threading.Lock()
        self._fields: dict[str, dict[Kind, _Column]] = {}
        self._is_open = False

    def mark(self, filter_: Filter, start: int, stop: int, bits: np.ndarray, offset: int) -> None:
        """Sets the bits of those documents from `start` to `stop` that pass the filter."""
        assert offset + stop - start <= 64 * len(bits)
        self._open()
        found = self._matches(filter_.with_scope(), 0, max(stop, self._documents))
        kernels.copy_bits(found, start, stop, bits, offset)

    def positions(self, filter_: Filter, start: int, stop: int) -> np.ndarray:
        bits = bitsets.empty(stop)
        self.mark(filter_, start, stop, bits, start)
        return bitsets.members(bits).astype(np.uint32)

    def types(self, field: str, start: int, stop: int, live: np.ndarray, offset: int) -> set[str]:
        """The types of value that live documents have in a field."""
        self._open()
        live, found = live.view(), set()
        live.flags.writeable = False
        for kind, (first, end, _) in self._columns(field).items():
            run = self._run
            nodes = run.postings[run.posting_offsets[first] : run.posting_offsets[end]]
            some = nodes[:_PROBED_POSTINGS]
            if kernels.has_live(some, run.objects, self._documents, start, stop, live, offset):
                found.add(kind)
            elif len(nodes) > len(some):
                own, moved = bitsets.empty(self._documents), np.zeros_like(live)
                self._mark_terms(own, np.array([[first, end]]), 0)
                kernels.copy_bits(own, start, stop, moved, offset)
                if np.bitwise_and(moved, live, moved).any():
                    found.add(kind)
        return {name for name, kinds in _TYPES.items() if not found.isdisjoint(kinds)}

    def known_fields(self, start: int, stop: int, live: np.ndarray, offset: int) -> list[str]:
        """The fields of an evenly spaced sample of the live documents."""
        if "metadata" not in self._arrays:
            return []
        own, known = bitsets.empty(stop), dict[str, None]()
        kernels.copy_bits(np.array(live), offset, offset + stop - start, own, start)
        words = np.flatnonzero(own)
        words = np.union1d(words[:: len(words) // _SAMPLED_DOCUMENTS + 1], words[-1:])
        chosen = bitsets.members(own[words])
        positions = words[chosen >> 6] << 6 | chosen & 63
        step = len(positions) // _SAMPLED_DOCUMENTS + 1
        for position in np.union1d(positions[::step], positions[-1:]).tolist():
            paths = paths_in(self._metadata(position))
            known |= dict.fromkeys(path for path in paths if len(path) <= _MAX_FIELD_CHARACTERS)
            if len(known) >= MAX_KNOWN_FIELDS:
                break
        return list(islice(known, MAX_KNOWN_FIELDS))

    def _open(self) -> None:
        if self._is_open:
            return
        with self._lock:
            if not self._is_open:
                arrays = self._arrays if ARRAYS[0] in self._arrays else index_metadata(self._arrays)
                self._documents = len(self._arrays["metadata_offsets"]) - 1 if arrays else 0
                if arrays:
                    *run, self._blocks, self._bitsets = (arrays[name] for name in ARRAYS)
                    self._run = Run(*run)
                self._is_open = True

    def _metadata(self, position: int) -> dict[str, Any]:
        offsets = self._arrays["metadata_offsets"]
        start, stop = offsets[position : position + 2] - offsets[0]
        return json.loads(self._arrays["metadata"][start:stop].tobytes() or "{}")

    def _columns(self, field: str) -> dict[Kind, _Column]:
        if (columns := self._fields.get(field)) is None and self._documents:
            key = field_key(utf8(field))
            edges = [column_key(key, kind) for kind in range(len(Kind) + 1)]
            everything = _Column(0, len(self._run.term_offsets) - 1, 0)
            firsts = self._search(everything, edges)[:, 0].tolist()
            spans = {kind: _Column(firsts[kind], firsts[kind + 1], len(edges[0])) for kind in Kind}
            columns = {kind: span for kind, span in spans.items() if span.first < span.end}
            if len(self._fields) >= _MAX_CACHED_FIELDS:
                self._fields.clear()
            if len(field) <= _MAX_FIELD_CHARACTERS:
                self._fields[field] = columns
        return columns or {}

    def _search(self, column: _Column, keys: Sequence[bytes]) -> np.ndarray:
        offsets = np.fromiter(map(len, [b"", *keys]), np.int64, len(keys) + 1).cumsum()
        joined = np.frombuffer(b"".join(keys), np.uint8)
        return kernels.search(self._run.terms, self._run.term_offsets, *column, joined, offsets)

    def _matches(self, condition: Condition, depth: int, nodes: int) -> np.ndarray:
        """A new bitset, in which only the bits of the nodes at `depth` mean anything."""
        match condition:
            case Not(part):
                bits = self._matches(part, depth, nodes)
                return np.invert(bits, bits)
            case Joined(True, ()):
                return ~bitsets.empty(nodes)
            case Joined(True, (first, *others)):
                bits = self._matches(first, depth, nodes)
                for part in others:
                    bits &= self._matches(part, depth, nodes)
                return bits
        self._add_matches(bits := bitsets.empty(nodes), condition, depth)
        return bits

    def _add_matches(self, bits: np.ndarray, condition: Condition, depth: int) -> None:
        match condition:
            case Joined(False, parts):
                for part in parts:
                    self._add_matches(bits, part, depth)
            case Joined() | Not():
                bits |= self._matches(condition, depth, 64 * len(bits))
            case Item():
                self._add_items(bits, condition, depth)
            case _ if columns := self._columns(condition.field):
                for terms in self._terms(condition, columns):
                    self._mark_terms(bits, terms, depth)

    def _add_items(self, bits: np.ndarray, condition: Item, depth: int) -> None:
        if (column := self._columns(condition.field).get(Kind.OBJECT)) is None:
            return
        own_depth, nodes = condition.field.count(".") + 1, self._documents + len(self._run.objects)
        items = self._matches(condition.part, own_depth, nodes)
        if items[0] & 1:  # node 0 is no item, so the condition holds wherever nothing is listed
            self._mark_terms(every := bitsets.empty(nodes), np.array([column[:2]]), own_depth)
            items &= every
        found = bitsets.members(items).astype(np.uint32)
        found.flags.writeable = False
        self._mark(bits, np.array([[0, len(found)]]), found, depth, self._blocks[:0])

    def _mark_terms(self, bits: np.ndarray, terms: np.ndarray, depth: int) -> None:
        self._mark(bits, self._run.posting_offsets[terms], self._run.postings, depth, self._blocks)

    def _mark(
        self, bits: np.ndarray, spans: np.ndarray, nodes: np.ndarray, depth: int, blocks: np.ndarray
    ) -> None:
        objects, documents = self._run.objects, self._documents
        kernels.mark(bits, spans, nodes, objects, documents, depth, blocks, self._bitsets)

    def _terms(
        self, leaf: AnyOf | Between | Exists, columns: Mapping[Kind, _Column]
    ) -> Iterator[np.ndarray]:
        """The terms that match, as arrays [n, 2] of a first term and an end."""
        if isinstance(leaf, Exists):
            for kind, column in columns.items():
                if kind in (Kind.OTHER_TEXT, Kind.NULL):  # neither empty text nor null exists
                    yield np.array([[self._search(column, [b""])[0, 1], column.end]])
                elif kind <= Kind.OBJECT:
                    yield np.array([column[:2]])
        elif isinstance(leaf, Between):
            for name, low, high in leaf.ends:
                for kind in columns.keys() & _KINDS[name]:
                    yield self._between(leaf, columns[kind], low, high)
        else:
            for name, values in leaf.by_type.items():
                kinds = _KINDS[name][: 1 if leaf.is_exact and name != "text" else None]
                if present := [columns[kind] for kind in kinds if kind in columns]:
                    keys = _keys(name, values)
                    for column in present:
                        found = self._search(column, keys)
                        yield found.reshape(-1, 4)[:, ::3].copy() if name == "timestamp" else found

    def _between(
        self, leaf: Between, column: _Column, low: Value | None, high: Value | None
    ) -> np.ndarray:
        span, doubtful = [column.first, column.end], set[int]()
        for end, bound, is_after in ((0, low, not leaf.with_low), (1, high, leaf.with_high)):
            if isinstance(bound, str) and len(key := utf8(bound)) > MAX_TEXT_BYTES:
                # Long texts that begin as the bound does are in the order of their digests.
                edges = [key[:MAX_TEXT_BYTES], key[:MAX_TEXT_BYTES] + b"\xff" * DIGEST_BYTES]
                first, beyond = self._search(column, edges)[:, 1].tolist()
                span[end] = first if end else beyond
                doubtful.update(range(first, beyond))
            elif bound is not None:
                span[end] = self._search(column, [_bound_key(bound, is_after)])[0, int(is_after)]
        checked = [[n, n + 1] for n in doubtful if _holds(leaf, self._text(leaf.field, column, n))]
        return np.array([[span[0], max(span)], *checked])

    def _text(self, field: str, column: _Column, term: int) -> str:
        """The whole of a long text, from the first document that has it."""
        terms, term_offsets, postings, posting_offsets, objects = self._run
        key = terms[term_offsets[term] + column.shared_bytes : term_offsets[term + 1]].tobytes()
        node = postings[posting_offsets[term]]
        while node >= self._documents:
            node = objects[node - self._documents, 0]
        values = values_at(self._metadata(node), field)
        items = [item for value in values for item in (value if type(value) is list else [value])]
        texts = [item for item in items if isinstance(item, str)]
        return texts[text_keys(texts).index(key)]


def warm() -> None:
    """Compiles the kernels, or loads them from their cache."""
    stored, bits = np.frombuffer(b'{"a":1}', np.uint8), bitsets.empty(1)
    index = MetadataIndex({"metadata": stored, "metadata_offsets": np.array([0, len(stored)])})
    index.mark(none_of("a", [1]), 0, 1, bits, 0)
    index.types("a", 0, 1, bits, 0)


def _keys(name: str, values: Sequence[Any]) -> list[bytes]:
    """The keys of values of one type. A period has two: its first instant and its last."""
    if name == "timestamp":
        return [instant_key(instant) for period in values for instant in period]
    if name == "text":
        return text_keys(values)
    return list(map(number_key if name == "number" else boolean_key, values))


def _bound_key(bound: Value, is_after: bool) -> bytes:
    if isinstance(bound, Period):
        return instant_key(bound.last if is_after else bound.first)
    return utf8(bound) if isinstance(bound, str) else number_key(bound)


def _holds(leaf: Between, text: str) -> bool:
    [(_, low, high)] = leaf.ends
    is_above = not isinstance(low, str) or low < text or (leaf.with_low and low == text)
    return is_above and (
        not isinstance(high, str) or text < high or (leaf.with_high and text == high)
    )
