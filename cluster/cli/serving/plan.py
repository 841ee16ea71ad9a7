"""`latefleet plan`."""

from dataclasses import asdict
from math import ceil
from typing import Annotated, Literal

from typer import Option

from cluster import measured
from cluster.capacity import Order, Worker, order
from cluster.cli import options
from cluster.cli.terminal import print_json, print_note, print_table
from cluster.sizing import build_core_seconds, index_size, parse_size
from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import MAX_REPLICAS, NBITS


def plan(
    documents: Annotated[int, Option(min=1, max=10**12, help="In the corpus.")],
    tokens_per_document: Annotated[float, Option(help="The mean number of vectors, unpooled.")],
    queries_per_second: Annotated[int, Option(min=0, max=10**9, help="At the busiest time.")] = 0,
    vector_queries: Annotated[
        bool, Option("--vector-queries", help="Callers send vectors, so nothing is encoded.")
    ] = False,
    replicas: Annotated[
        int, Option(min=1, max=MAX_REPLICAS, help="The least for each shard. A rate may need more.")
    ] = 2,
    device: Annotated[Literal["cpu", "cuda"], Option(help="Where shards search.")] = "cpu",
    from_disk: Annotated[
        bool, Option("--from-disk", help="Let a shard be larger than its worker's memory.")
    ] = False,
    shard_memory: Annotated[str, Option(help="The most that a replica's worker has.")] = "32GiB",
    shard_cpus: Annotated[int, Option(min=1, max=4096, help="That worker's cores.")] = 8,
    gpu_memory: Annotated[str, Option(help="Of its GPU, with --device cuda.")] = "80GB",
    nbits: Annotated[int, Option(help="Residual bits: 1, 2 or 4.")] = 2,
    pool: Annotated[int, Option(min=1, max=1024, help="As given to `build`.")] = 1,
    dim: Annotated[int, Option(min=1, max=2**16, help="The vectors' dimension.")] = 128,
    text_bytes: Annotated[
        int | None,
        Option(min=0, max=2**31, help="A document's mean text and metadata. By default, prose's."),
    ] = None,
    build_cores: Annotated[int, Option(min=1, help="CPU cores that encode the corpus.")] = 64,
    json: options.Json = False,
) -> None:
    """Project an index's size, its build time, and the machines that serve it at a rate."""
    if nbits not in NBITS:
        raise InvalidArgument(f"--nbits must be 1, 2 or 4, not {nbits}")
    if not 1 <= tokens_per_document <= 10**7:
        raise InvalidArgument("--tokens-per-document must be from 1 to 10,000,000")
    if from_disk and device == "cuda":
        raise InvalidArgument("--from-disk is for shards on CPUs, so leave out --device cuda")
    if text_bytes is None:
        text_bytes = ceil(measured.TEXT_BYTES_PER_TOKEN * tokens_per_document)
    size = index_size(documents, max(1, tokens_per_document / pool), nbits, dim, text_bytes)
    gpu = max(1, parse_size(gpu_memory)) if device == "cuda" else 0
    worker = Worker(parse_size(shard_memory), shard_cpus, gpu, from_disk)
    machines = order(size, worker, queries_per_second, replicas, not vector_queries)
    tokens = ceil(documents * tokens_per_document)
    core_hours = build_core_seconds(tokens, encodes=True) / 3600
    report = {
        **{name: getattr(size, name) for name in ("vectors", "centroids", "bytes", "text_bytes")},
        **asdict(machines),
        "build_core_hours": round(core_hours, 3),
        "build_hours": round(core_hours / build_cores, 3),
        "build_gpu_hours": round(tokens / measured.ENCODED_PER_GPU_SECOND / 3600, 3),
    }
    values = _chart_values(machines, from_disk)
    print_note("a projection, not a measurement")
    if json:
        print_json(report | {"chart_values": values})
    else:
        print_table(report.items())
        print(f"\nThe same, as values to set in the Helm chart:\n{values}")


def _chart_values(machines: Order, from_disk: bool) -> str:
    values = {
        "initialLayout.shards": machines.shards,
        "initialLayout.replicas": machines.replicas,
        "workers.maxCount": 2 * machines.workers,  # for a new layout beside the old
        "workers.cpu": machines.worker_cores,
        "workers.memory": f"{ceil(machines.worker_memory_bytes / 2**30)}Gi",
        "workers.disk": f"{ceil(machines.worker_disk_bytes / 2**30)}Gi",
        "workers.gpus": int(bool(machines.gpus)),
        "coordinators.count": machines.coordinators,
        "coordinators.cpu": machines.coordinator_cores,
        "fromDisk": str(from_disk).lower(),
    }
    return ",".join(f"{name}={value}" for name, value in values.items())
