"""Projects the machines that serve an index at a rate of queries."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log

from cluster import measured
from cluster.sizing import IndexSize
from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import MAX_REPLICAS, MAX_SHARDS

# A compaction or a new layout loads beside the old shard, and Ray needs the rest.
MEMORY_SHARE = 0.45
LOAD_SHARE = 0.6  # of the peak rate. Beyond it, queries queue
_LEAST_WORKER_BYTES = 4 * 2**30
_LEAST_COORDINATORS = 2


@dataclass(frozen=True, slots=True)
class Worker:
    """The largest machine that one replica may have."""

    memory: int
    cores: int
    gpu_memory: int = 0  # 0 searches on the CPU
    from_disk: bool = False


@dataclass(frozen=True, slots=True)
class Order:
    shards: int
    replicas: int
    shard_memory_bytes: int  # what a replica uses
    shard_gpu_bytes: int
    shard_search_ms: float
    workers: int
    worker_cores: int
    worker_memory_bytes: int
    worker_disk_bytes: int  # to cache its part of an index in a bucket, twice
    gpus: int
    coordinators: int
    coordinator_cores: int
    queries_per_second: int  # that this serves with room to spare


def order(
    size: IndexSize,
    worker: Worker,
    rate: float,
    least_replicas: int,
    text_queries: bool,
) -> Order:
    """The fewest shards that fit the workers, and enough replicas and coordinators for `rate`."""

    def needs(shards: int) -> tuple[int, int]:
        """A replica's bytes in memory, and on its GPU."""
        if not worker.gpu_memory:
            return size.replica_bytes(shards, worker.from_disk), 0
        host = size.replica_bytes(shards, from_disk=True) + measured.GPU_HOST_BYTES
        return host, gpu_bytes(size, shards)

    def fits(shards: int) -> bool:
        host, gpu = needs(shards)
        return host <= MEMORY_SHARE * worker.memory and gpu <= MEMORY_SHARE * worker.gpu_memory

    if not fits(MAX_SHARDS):
        host, gpu = (each / MEMORY_SHARE / 1e9 for each in needs(MAX_SHARDS))
        on_gpu = f" and a --gpu-memory of {gpu:.1f} GB" if gpu else ""
        raise InvalidArgument(
            f"even {MAX_SHARDS:,} shards need a --shard-memory of {host:.1f} GB{on_gpu}"
        )
    shards = bisect_left(range(MAX_SHARDS), True, lo=1, key=fits)
    host, gpu = needs(shards)

    on_cpu = measured.DISK_SEARCH_MS if worker.from_disk else measured.CPU_SEARCH_MS
    search_ms = _along(measured.GPU_SEARCH_MS if gpu else on_cpu, size.vectors / shards)
    per_replica = LOAD_SHARE * 1000 * (1 if gpu else worker.cores) / search_ms
    replicas = max(least_replicas, ceil(rate / per_replica))
    if replicas > MAX_REPLICAS:
        raise InvalidArgument(
            f"that rate needs {replicas:,} replicas, and a service has at most {MAX_REPLICAS}; "
            "choose faster workers, or divide the rate among several services"
        )

    cores = 4 if text_queries else 2
    coordinator_ms = max(  # its Python runs on one core, and its encoder on all
        _along(measured.COORDINATOR_MS, shards), text_queries * measured.TEXT_QUERY_CORE_MS / cores
    )
    per_coordinator = LOAD_SHARE * 1000 / coordinator_ms
    coordinators = max(_LEAST_COORDINATORS, ceil(rate / per_coordinator))

    enough = max(_LEAST_WORKER_BYTES, ceil(host / MEMORY_SHARE))
    return Order(
        shards=shards,
        replicas=replicas,
        shard_memory_bytes=host,
        shard_gpu_bytes=gpu,
        shard_search_ms=round(search_ms, 2),
        workers=shards * replicas,
        worker_cores=worker.cores,
        worker_memory_bytes=worker.memory if worker.from_disk else min(worker.memory, enough),
        worker_disk_bytes=2 * (size.codebook_bytes + ceil(size.bytes / shards)),
        gpus=shards * replicas if gpu else 0,
        coordinators=coordinators,
        coordinator_cores=cores,
        queries_per_second=int(min(replicas * per_replica, coordinators * per_coordinator)),
    )


def gpu_bytes(size: IndexSize, shards: int) -> int:
    """For a shard that is all on its GPU."""
    vectors = size.vectors * (measured.GPU_BYTES_PER_VECTOR + size.residual_bytes)
    divided = vectors + size.documents * measured.GPU_BYTES_PER_DOCUMENT
    codebook = size.codebook_bytes + size.centroids * measured.GPU_BYTES_PER_CENTROID
    return measured.GPU_RUNTIME_BYTES + codebook + ceil(divided / shards)


def _along(points: Sequence[tuple[float, float]], x: float) -> float:
    """Joins measured points by power laws. It is flat before the first, and extends the last."""
    if x <= points[0][0]:
        return points[0][1]
    after = min(bisect_left(points, (x, 0)), len(points) - 1)
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 * (x / x0) ** (log(y1 / y0) / log(x1 / x0))
