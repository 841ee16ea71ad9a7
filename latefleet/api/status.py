"""The status of an index and of the shards that serve it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

PENDING, LOADING, READY, UNAVAILABLE = "pending", "loading", "ready", "unavailable"


class ViewKey(NamedTuple):
    """Identifies a view: a generation, and the base (the mapped segments) it is searched on."""

    base: int  # a digest of the base's segments
    generation: int
    checksum: int  # the manifest's, since a restored index reuses generation numbers


@dataclass(frozen=True, slots=True)
class ShardStatus:
    """One replica of a shard. One that is unavailable shows what it last reported."""

    shard: int
    replica: int
    state: str
    node: str
    pid: int
    device: str
    documents: int
    vectors: int
    generation: int
    memory_bytes: int  # resident, mapped files included
    last_error: str = ""  # kept after it recovers


@dataclass(frozen=True, slots=True)
class Status:
    generation: int
    documents: int
    vectors: int
    bytes: int
    dim: int
    nbits: int
    model: str  # empty if the index is searched with vectors only
    replicas: int = 0  # wanted for each shard; 0 if no cluster serves the index
    shards: tuple[ShardStatus, ...] = ()
    search_defaults: dict[str, Any] = field(default_factory=dict, hash=False)
    advice: str = ""  # maintenance that the index needs and that only the user can start

    def of_scope(self, documents: int) -> "Status":
        """What a scoped token may know: its own documents' number, and how to search them."""
        about = self.dim, self.nbits, self.model
        return Status(
            self.generation, documents, 0, 0, *about, search_defaults=self.search_defaults
        )
