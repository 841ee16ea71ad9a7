"""The documents of a shard that one search may find."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from latefleet.api.filters import Filter
from latefleet.api.metadata import paths_in
from shard_worker.documents.holding import Holding
from shard_worker.documents.matching import columns_of, matches

_SAMPLED_DOCUMENTS = 64
_MOST_KNOWN_FIELDS = 100
_MOST_FIELD_CHARACTERS = 256


@dataclass(frozen=True, slots=True)
class Subset:
    allowed: np.ndarray | None  # bool [documents], by position; None for all
    documents: int
    # For each of the filter's fields, the types that live documents have there; none if absent.
    field_types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    known_fields: tuple[str, ...] = ()  # some that exist, if one of the filter's is absent

    @classmethod
    def of(cls, allowed: np.ndarray) -> "Subset":
        count = int(np.count_nonzero(allowed))
        return cls(None if count == len(allowed) else allowed, count)


def filtered(holding: Holding, filter_: Filter) -> Subset:
    allowed, first = holding.live.copy(), 0
    types = dict.fromkeys(filter_.fields, frozenset[str]())
    for segment, start, stop in holding.parts:
        columns, own = columns_of(segment, filter_.fields), allowed[first : first + stop - start]
        for name in types:
            types[name] |= columns[name].types(start, own)
        own &= matches(filter_.condition, columns)[start:stop]
        first += stop - start
    known = () if all(types.values()) else _known_fields(holding)
    return replace(Subset.of(allowed), field_types=types, known_fields=known)


def listed(holding: Holding, within: Subset, ids: tuple[str, ...]) -> Subset:
    allowed = np.zeros(len(holding.ids), bool)
    allowed[holding.positions[holding.numbers_of(ids)]] = True
    if within.allowed is not None:
        allowed &= within.allowed
    subset = Subset.of(allowed)
    return replace(within, allowed=subset.allowed, documents=subset.documents)


def _known_fields(holding: Holding) -> tuple[str, ...]:
    """Those of the first live document in each of some equal stretches, and of the last."""
    live, known = holding.live, dict[str, None]()
    step = len(live) // _SAMPLED_DOCUMENTS + 1
    sample = {at + int(live[at : at + step].argmax()) for at in range(0, len(live), step)}
    for position in sorted(sample | {len(live) - 1}) if sample else ():
        if live[position]:
            part, place = holding.homes[holding.numbers[position]].tolist()
            _, metadata = holding.parts[part].segment.content(place, text=False)
            known |= dict.fromkeys(paths_in(metadata))
        if len(known) >= _MOST_KNOWN_FIELDS:
            break
    short = (name for name in known if len(name) <= _MOST_FIELD_CHARACTERS)
    return tuple(islice(short, _MOST_KNOWN_FIELDS))
