"""The documents of a shard that one search may find."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from latefleet.api.filters import Filter
from latefleet.api.metadata import paths_in
from shard_worker.documents.document_map import DocumentMap, with_rows
from shard_worker.documents.filter_index import field_indexes, matches

_SAMPLED_DOCUMENTS = 64
_MAX_KNOWN_FIELDS = 100
_MAX_FIELD_CHARACTERS = 256


@dataclass(frozen=True, slots=True)
class DocumentSet:
    allowed: np.ndarray | None  # bool [documents], by row; None for all
    documents: int
    # For each of the filter's fields, the types that live documents have there; none if absent.
    field_types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    known_fields: tuple[str, ...] = ()  # examples for a warning, if a filter's field is absent

    @classmethod
    def of(cls, allowed: np.ndarray) -> "DocumentSet":
        count = int(np.count_nonzero(allowed))
        return cls(None if count == len(allowed) else allowed, count)


def filtered(document_map: DocumentMap, filter_: Filter) -> DocumentSet:
    allowed = document_map.live.copy()
    types = dict.fromkeys(filter_.fields, frozenset[str]())
    for (segment, start, stop), rows in with_rows(document_map.slices):
        columns, own = field_indexes(segment, filter_.fields), allowed[rows]
        for name in types:
            types[name] |= columns[name].types(start, own)
        own &= matches(filter_.condition, columns)[start:stop]
    known = () if all(types.values()) else _known_fields(document_map)
    return replace(DocumentSet.of(allowed), field_types=types, known_fields=known)


def listed(document_map: DocumentMap, within: DocumentSet, ids: tuple[str, ...]) -> DocumentSet:
    allowed = np.zeros(len(document_map.ids), bool)
    allowed[document_map.rows[document_map.ordinals_of(ids)]] = True
    if within.allowed is not None:
        allowed &= within.allowed
    both = DocumentSet.of(allowed)
    return replace(within, allowed=both.allowed, documents=both.documents)


def _known_fields(document_map: DocumentMap) -> tuple[str, ...]:
    """The metadata fields of an evenly spaced sample of the live documents."""
    live, known = document_map.live, dict[str, None]()
    step = len(live) // _SAMPLED_DOCUMENTS + 1
    sample = {at + int(live[at : at + step].argmax()) for at in range(0, len(live), step)}
    for row in sorted(sample | {len(live) - 1}) if sample else ():
        if live[row]:
            slice_, segment_row = document_map.addresses[document_map.ordinals[row]].tolist()
            _, metadata = document_map.slices[slice_].segment.content(segment_row, text=False)
            known |= dict.fromkeys(paths_in(metadata))
        if len(known) >= _MAX_KNOWN_FIELDS:
            break
    short = (name for name in known if len(name) <= _MAX_FIELD_CHARACTERS)
    return tuple(islice(short, _MAX_KNOWN_FIELDS))
