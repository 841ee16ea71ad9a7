"""The documents of a shard that one search may find."""

from typing import NamedTuple

import numpy as np

from latefleet.filters import Filter
from shard_worker.holding import Holding
from shard_worker.matching import columns_of, matches


class Subset(NamedTuple):
    allowed: np.ndarray | None  # bool [documents], by position; None for all
    documents: int
    absent_fields: tuple[str, ...] = ()  # of the filter's, those that no document here has

    @classmethod
    def of(cls, allowed: np.ndarray, absent_fields: tuple[str, ...] = ()) -> "Subset":
        count = int(np.count_nonzero(allowed))
        return cls(None if count == len(allowed) else allowed, count, absent_fields)


def filtered(holding: Holding, filter_: Filter) -> Subset:
    allowed, absent, first = holding.live.copy(), set(filter_.fields), 0
    for segment, start, stop in holding.parts:
        columns, own = columns_of(segment, filter_.fields), allowed[first : first + stop - start]
        absent -= {field for field in absent if (columns[field].has_key[start:stop] & own).any()}
        own &= matches(filter_.condition, columns)[start:stop]
        first += stop - start
    return Subset.of(allowed, tuple(absent))


def listed(holding: Holding, within: Subset, ids: tuple[str, ...]) -> Subset:
    allowed = np.zeros(len(holding.ids), bool)
    allowed[holding.positions[holding.numbers_of(ids)]] = True
    if within.allowed is not None:
        allowed &= within.allowed
    return Subset.of(allowed, within.absent_fields)
