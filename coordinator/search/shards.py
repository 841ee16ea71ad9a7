"""The interface through which a search asks shards, and its form for shards in this process."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from coordinator.search.budgets import ShardSize
from coordinator.search.call import Call
from latefleet.api.filters import Filter
from latefleet.api.settings import SearchSettings
from latefleet.api.shard_results import Detail, ShardResults
from latefleet.api.specs import FieldSelection, Scope

if TYPE_CHECKING:
    from shard_worker.shard import Shard

ShardSearch = tuple[list[np.ndarray], SearchSettings]  # queries, float32 [tokens, dim] each
Finalists = list[tuple[np.ndarray, list[str]]]  # queries, each with the ids to rescore


class Shards(Protocol):
    """The shards of one view."""

    sizes: Sequence[ShardSize]  # by shard

    def session(self, call: Call, allow_partial: bool = False) -> "Session": ...


class Session(Protocol):
    """One call's requests to shards. Each method takes and returns a mapping by shard.

    If a shard does not answer, a method raises. With `allow_partial` it leaves the shard out
    instead, and adds it to `missing`.
    """

    @property
    def missing(self) -> Mapping[int, str]:
        """The shards that were given up on, and why."""

    def search(
        self,
        searches: Mapping[int, ShardSearch],
        scope: Scope,
        detail: Detail,
        fields: FieldSelection,
        traced_id: str | None,
    ) -> dict[int, ShardResults]:
        """`traced_id` is an id whose shard is to say which stage it reached."""

    def rescore(
        self, finalists: Mapping[int, Finalists], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]: ...

    def get(
        self, ids: Mapping[int, list[str]], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        """The documents of those ids that each shard holds."""

    def scan(
        self, limits: Mapping[int, int], after: str, filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        """Up to so many of each shard's first documents with greater ids, in the order of ids."""

    def count(self, shards: Iterable[int], filter_: Filter | None) -> dict[int, int]: ...


def nonempty(shards: Shards) -> list[int]:
    return [shard for shard, size in enumerate(shards.sizes) if size.documents]


class LocalShards:
    """Shards in this process. They are searched one after another, on the caller's thread."""

    def __init__(self, shards: Sequence["Shard"]) -> None:
        self._shards = shards
        self.missing: Mapping[int, str] = {}
        self.sizes: Sequence[ShardSize] = [
            ShardSize(shard.documents, shard.document_map.vectors) for shard in shards
        ]

    def session(self, call: Call, allow_partial: bool = False) -> Session:
        return self

    def search(
        self,
        searches: Mapping[int, ShardSearch],
        scope: Scope,
        detail: Detail,
        fields: FieldSelection,
        traced_id: str | None,
    ) -> dict[int, ShardResults]:
        return {
            n: self._shards[n].search_batch(*search, scope, detail, fields, traced_id)
            for n, search in searches.items()
        }

    def rescore(
        self, finalists: Mapping[int, Finalists], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        return {n: self._shards[n].rescore(own, fields, filter_) for n, own in finalists.items()}

    def get(
        self, ids: Mapping[int, list[str]], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        return {n: self._shards[n].get(own, fields, filter_) for n, own in ids.items()}

    def scan(
        self, limits: Mapping[int, int], after: str, filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        scope = Scope(filter_)
        return {n: self._shards[n].scan(scope, after, limit, fields) for n, limit in limits.items()}

    def count(self, shards: Iterable[int], filter_: Filter | None) -> dict[int, int]:
        return {n: self._shards[n].count(Scope(filter_)) for n in shards}
