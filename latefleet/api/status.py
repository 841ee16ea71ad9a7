"""The status of an index and of the shards that serve it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from latefleet.index.reader import Index

PENDING, LOADING, READY, UNAVAILABLE = "pending", "loading", "ready", "unavailable"


class ViewKey(NamedTuple):
    """Identifies a view: a generation, and the base (the mapped segments) it is searched on."""

    base: int  # a digest of the base's segments
    generation: int
    checksum: int  # the manifest's, since a restored index reuses generation numbers

    @classmethod
    def of(cls, index: "Index", mapped: "Index") -> "ViewKey":
        checksum = int(index.manifest.header.checksum[:16], 16)
        return cls(mapped.manifest.base_digest, index.generation, checksum)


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

    @classmethod
    def of_index(cls, index: "Index") -> "Status":
        from latefleet.index.updates.policy import advice

        return cls(
            generation=index.generation,
            documents=index.documents,
            vectors=index.vectors,
            bytes=index.bytes,
            dim=index.dim,
            nbits=index.nbits,
            model=index.encoder["name"] if index.encoder else "",
            search_defaults=dict(index.manifest.search_defaults),
            advice=advice(index.manifest),
        )
