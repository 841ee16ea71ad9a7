"""A view: the generation that a coordinator searches, and the base that shards map for it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from coordinator.search.budgets import ShardSize
from coordinator.search.encoding import QueryEncoding
from latefleet.api.status import Status, ViewKey
from latefleet.index.partition import shard_sizes
from latefleet.index.reader import Index


@dataclass(frozen=True)
class IndexView:
    index: Index
    base_index: Index  # the newest generation of the base that shards map
    encoding: QueryEncoding

    @classmethod
    def of(cls, index: Index, encoding: QueryEncoding) -> "IndexView":
        return cls(index, index, encoding)

    @cached_property
    def generation(self) -> int:
        return self.index.generation

    @cached_property
    def key(self) -> ViewKey:
        return self.index.view_key(self.base_index)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return self.index.manifest.search_defaults

    @cached_property
    def status(self) -> Status:
        return self.index.status()

    def advanced(self, index: Index) -> "IndexView":
        """The view of a later generation on the same base; or this one, if there can be none."""
        if index.epoch != self.index.epoch or index.generation <= self.generation:
            return self
        is_same = index.manifest.base == self.base_index.manifest.base
        return replace(self, index=index, base_index=index if is_same else self.base_index)

    def sizes(self, shards: int) -> list[ShardSize]:
        """Sizes are approximate after writes, but zero is always exact."""
        base_index = self.base_index
        name = f"sizes {self.key.base} {shards}"
        stored = base_index.once(
            base_index.manifest.codebook.path, name, lambda: shard_sizes(base_index, shards)
        )
        if self.index is base_index and not base_index.manifest.changes:
            return [ShardSize(*size) for size in stored]
        documents, vectors = map(sum, zip(*stored, strict=True))
        added = (self.index.documents - documents, self.index.vectors - vectors)
        more = [1 + max(0, count) // shards for count in added]
        return [ShardSize(size[0] + more[0], size[1] + more[1]) for size in stored]
