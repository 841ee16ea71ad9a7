"""What a RootSearcher needs of its shards, and the shards that live in its own process."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from coordinator.search.budgets import ShardSize
from coordinator.search.call import Call
from latefleet.api.filters import Filter
from latefleet.api.results import Detail, ShardResult
from latefleet.api.settings import SearchSettings
from latefleet.api.specs import FieldSelection, Scope

if TYPE_CHECKING:
    from shard_worker.shard import Shard

Ask = tuple[list[np.ndarray], SearchSettings]  # queries, float32 [tokens, dim] each
Finalists = list[tuple[np.ndarray, list[str]]]  # queries, each with the ids to rescore


class Shards(Protocol):
    """The shards of one generation, by number.

    If one does not answer, a method raises; or, if the call allows it, adds the shard to
    `call.missing` and leaves it out.
    """

    sizes: Sequence[ShardSize]

    def search(
        self,
        asks: Mapping[int, Ask],
        scope: Scope,
        detail: Detail,
        reading: FieldSelection,
        call: Call,
    ) -> dict[int, list[ShardResult]]: ...

    def rescore(
        self,
        asks: Mapping[int, Finalists],
        filter_: Filter | None,
        reading: FieldSelection,
        call: Call,
    ) -> dict[int, list[ShardResult]]: ...

    def get(
        self, ids: Mapping[int, list[str]], reading: FieldSelection, call: Call
    ) -> dict[int, ShardResult]: ...


def holders(shards: Shards) -> list[int]:
    return [shard for shard, size in enumerate(shards.sizes) if size.documents]


class LocalShards:
    """Searched one after another, on the caller's thread."""

    def __init__(self, shards: Sequence["Shard"]) -> None:
        self._shards = shards
        self.sizes: Sequence[ShardSize] = [
            ShardSize(shard.documents, shard.document_map.vectors) for shard in shards
        ]

    def search(
        self,
        asks: Mapping[int, Ask],
        scope: Scope,
        detail: Detail,
        reading: FieldSelection,
        call: Call,
    ) -> dict[int, list[ShardResult]]:
        return {
            n: self._shards[n].search_batch(*ask, scope, detail, reading, call.followed)
            for n, ask in asks.items()
        }

    def rescore(
        self,
        asks: Mapping[int, Finalists],
        filter_: Filter | None,
        reading: FieldSelection,
        call: Call,
    ) -> dict[int, list[ShardResult]]:
        return {n: self._shards[n].rescore(asked, reading, filter_) for n, asked in asks.items()}

    def get(
        self, ids: Mapping[int, list[str]], reading: FieldSelection, call: Call
    ) -> dict[int, ShardResult]:
        return {number: self._shards[number].get(wanted, reading) for number, wanted in ids.items()}
