"""Decides where a shard's arrays live, from the memory that is free."""

from enum import Enum
from typing import NamedTuple

from latefleet.api.errors import InvalidArgument
from latefleet.codec.codebook import Codebook
from shard_worker.cuda.tables import padded_dim

_MAX_WORKSPACE = 2**31
_MIN_WORKSPACE = 2**28  # also covers loading
_SPARE = 2**28  # for the code of the kernels and of torch's libraries


class Tier(Enum):
    DEVICE = "all on the GPU"
    HOST = "residuals in host memory"


class Extent(NamedTuple):
    documents: int
    vectors: int


class MemoryPlan(NamedTuple):
    tier: Tier
    workspace: int  # bytes for the batch in flight, and as many again for captured graphs


def plan_memory(
    codebook: Codebook, shard: Extent, index: Extent, free: int, host_free: int
) -> MemoryPlan:
    """The fastest tier that fits `free` bytes on the GPU and `host_free` on the host."""

    def fits(extent: Extent, tier: Tier) -> bool:
        residuals = extent.vectors * codebook.residual_bytes if tier is Tier.HOST else 0
        return device_bytes(codebook, extent, tier) <= free and residuals <= host_free

    for tier in Tier:
        if fits(shard, tier):
            least = _least_workspace(codebook, shard)
            unused = free - device_bytes(codebook, shard, tier)
            return MemoryPlan(tier, max(least, min(least + unused // 4, _MAX_WORKSPACE)))

    def shards_that_fit(tier: Tier) -> int:
        # Shards are balanced by vectors, so this one's documents shrink in step with them.
        low, high = max(1, round(index.vectors / max(1, shard.vectors))), 2**40
        while high - low > 1:
            middle = (low + high) // 2
            vectors = -(-index.vectors // middle)
            smaller = Extent(-(-shard.documents * vectors // max(1, shard.vectors)), vectors)
            low, high = (low, middle) if fits(smaller, tier) else (middle, high)
        return high

    problem = (
        f"a shard of {shard.vectors:,} vectors needs "
        f"{_gb(device_bytes(codebook, shard, Tier.DEVICE))} on its GPU, or "
        f"{_gb(device_bytes(codebook, shard, Tier.HOST))} there and "
        f"{_gb(shard.vectors * codebook.residual_bytes)} of host memory, but has {_gb(free)} "
        f"and {_gb(host_free)}"
    )
    fewest, on_device = shards_that_fit(Tier.HOST), shards_that_fit(Tier.DEVICE)
    if on_device > index.documents:
        raise InvalidArgument(f"{problem}; no number of shards fits that, so use --device cpu")
    raise InvalidArgument(
        f"{problem}; with that much memory each, --shards {min(fewest, on_device)} would fit "
        f"({on_device} for everything on the GPU); add GPUs for them, or use --device cpu"
    )


def device_bytes(codebook: Codebook, extent: Extent, tier: Tier) -> int:
    """The least GPU memory that serves a shard."""
    # A code, two weights, and at most one list entry.
    per_vector = 4 + 2 + 4 + (codebook.residual_bytes if tier is Tier.DEVICE else 0)
    per_centroid = padded_dim(codebook) * (1 if codebook.centroid_remainders is None else 5) + 16
    tables = extent.vectors * per_vector + extent.documents * 12
    tables += codebook.ncentroids * per_centroid
    return tables + 2 * _least_workspace(codebook, extent) + _SPARE


def _least_workspace(codebook: Codebook, extent: Extent) -> int:
    """Enough for one long query at default depths."""
    return _MIN_WORKSPACE + 320 * codebook.ncentroids + 200 * extent.documents


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
