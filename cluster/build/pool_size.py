"""Chooses how many workers a build gets, and whether they use GPUs."""

from collections.abc import Callable
from dataclasses import replace

import ray

from cluster.runtime.nodes import survey_nodes
from cluster.runtime.placement import PLACEMENT_SECONDS
from cluster.runtime.progress import every
from cluster.runtime.worker_pool import NOTICE_SECONDS, PoolSize, result_of
from latefleet.api.errors import Unavailable
from latefleet.devices import choose_device

MAX_THREADS = 16  # more threads than this mostly wait for the GIL
GPU_SHARE = 0.5  # two workers a GPU, so that it computes while one of them reads or tokenises
_GPU_THREADS = 8  # each holds working memory on the GPU
_TORCH_BYTES = 2**31  # about what torch's CUDA libraries add to a worker
GPU_NODE_SECONDS = 900  # a cloud takes minutes to start one
Nodes = list[dict[str, float]]  # each node's resources, by Ray's names


def cpu_pool_size(nodes: Nodes, units: int, memory: int, threaded: bool) -> PoolSize:
    """As many workers as the nodes' CPUs and memory can hold, and the units can keep busy.

    With `threaded`, a node runs a few processes with many threads each, which saves memory.
    """
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1] or [{"CPU": 1, "memory": memory}]
    cpus = int(min(node["CPU"] for node in nodes))
    processes_per_node = -(-cpus // MAX_THREADS)
    threads = cpus // processes_per_node if threaded else 1
    memory = int(min(memory, max(node.get("memory", 0) for node in nodes)))
    fitting = sum(
        int(min(node["CPU"] // threads, node.get("memory", 0) // max(memory, 1) or 1))
        for node in nodes
    )
    return PoolSize(min(fitting, -(-units // threads)), threads, memory, cpus)


def gpu_pool_size(nodes: Nodes, units: int, memory: int) -> PoolSize | None:
    """Workers for the nodes that have both a CPU and a free GPU share. None if no node has."""
    nodes = [node for node in nodes if node.get("GPU", 0) > 0 and node.get("CPU", 0) >= 1]
    if not nodes:
        return None
    gpus = min(GPU_SHARE, max(node["GPU"] for node in nodes))
    limited = [node | {"CPU": min(node["CPU"], node["GPU"] // gpus)} for node in nodes]
    size = cpu_pool_size(limited, units, memory + _TORCH_BYTES, threaded=False)
    threads = int(min(_GPU_THREADS, *(node["CPU"] for node in nodes)))
    return replace(size, training_threads=threads, gpus=gpus)


def choose_pool_size(
    device: str, units: int, memory: int, threaded: bool, note: Callable[[str], None]
) -> PoolSize:
    """cuda waits for a GPU, which an autoscaler sees as demand. auto takes only free ones."""

    def nodes() -> Nodes:
        return [n.total | {"GPU": n.free.get("GPU", 0.0)} for n in survey_nodes().values()]

    size = None if device == "cpu" else gpu_pool_size(nodes(), units, memory)
    if size is None and device == "cuda":
        with every(NOTICE_SECONDS, lambda: note("waiting for Ray to offer a GPU and a CPU")):
            _device_of_a_worker(device, GPU_SHARE, GPU_NODE_SECONDS, cpus=1)
        # By the nodes' totals, since the survey may still show that worker's share as taken.
        least = PoolSize(1, 1, memory + _TORCH_BYTES, 1, GPU_SHARE)
        return gpu_pool_size([n.total for n in survey_nodes().values()], units, memory) or least
    if size is not None and _device_of_a_worker(device, size.gpus, PLACEMENT_SECONDS) == "cuda":
        return size
    return cpu_pool_size(nodes(), units, memory, threaded)


def _device_of_a_worker(device: str, gpus: float, seconds: float, cpus: int = 0) -> str:
    """Asks a worker, because Ray counts GPUs whether or not torch can use them."""
    answer = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1)(choose_device).remote(device)
    if not ray.wait([answer], timeout=seconds)[0]:
        raise Unavailable(
            f"no worker started on a GPU within {seconds:g} s; `ray status` shows what holds them. "
            "Free one, let the autoscaler add one, or use --device cpu"
        )
    return result_of(answer)
