"""The documents of a shard that one search may find."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from latefleet.api.filters import Filter
from latefleet.index.derived import bitsets
from latefleet.index.metadata.matching import MAX_KNOWN_FIELDS, MetadataIndex
from shard_worker.documents.document_map import DocumentMap, Selection


@dataclass(frozen=True)
class DocumentSet:
    document_map: DocumentMap
    numbers: np.ndarray  # a bitset
    # For each of the filter's fields, the types that live documents have there; none if absent.
    field_types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    known_fields: tuple[str, ...] = ()  # examples for a warning, if a filter's field is absent

    @cached_property
    def documents(self) -> int:
        return bitsets.count(self.numbers)

    @cached_property
    def selection(self) -> Selection:
        live = self.document_map.live
        return live if self.numbers is live.numbers else self.document_map.selection(self.numbers)

    @cached_property
    def rows(self) -> int:
        has_passages = self.document_map.has_passages
        return bitsets.count(self.selection.rows) if has_passages else self.documents

    @cached_property
    def allowed(self) -> np.ndarray | None:
        """A bitset of rows, or None for all."""
        return None if self.documents == self.document_map.documents else self.selection.rows

    def without(self, numbers: np.ndarray) -> "DocumentSet":
        left = self.document_map.except_for(self.selection, numbers)
        rest = replace(self, numbers=left.numbers)
        vars(rest)["selection"] = left  # which would otherwise visit every document that is left
        return rest

    def listed(self, ids: tuple[str, ...]) -> "DocumentSet":
        numbers = self.document_map.find(ids, self.numbers)
        return replace(self, numbers=bitsets.of(numbers, self.document_map.documents))


def filtered(document_map: DocumentMap, filter_: Filter) -> DocumentSet:
    """Types and known fields come only from documents within the filter's scope, if it has one."""
    visible = document_map.live.numbers
    if filter_.scope is not None:
        visible = _matching(document_map, filter_.scope)
    types = {
        name: frozenset().union(
            *(index.types(name, *span, visible, at) for index, span, at in _indexes(document_map))
        )
        for name in filter_.fields
    }
    known: tuple[str, ...] = ()
    if not all(types.values()):
        each = (ix.known_fields(*span, visible, at) for ix, span, at in _indexes(document_map))
        known = tuple(islice(dict.fromkeys(chain.from_iterable(each)), MAX_KNOWN_FIELDS))
    return DocumentSet(document_map, _matching(document_map, filter_), types, known)


def _matching(document_map: DocumentMap, filter_: Filter) -> np.ndarray:
    numbers = bitsets.empty(document_map.documents)
    for index, (start, stop), first in _indexes(document_map):
        index.mark(filter_, start, stop, numbers, first)
    numbers &= document_map.live.numbers
    return numbers


def _indexes(document_map: DocumentMap) -> Iterator[tuple[MetadataIndex, tuple[int, int], int]]:
    """Each slice's metadata index, its start and stop there, and its first number."""
    pairs = zip(document_map.slices, document_map.first_numbers, strict=False)
    return ((each.segment.metadata_index, each[1:], first) for each, first in pairs)
