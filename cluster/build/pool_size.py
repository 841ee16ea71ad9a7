"""Chooses how many workers a build gets on Ray, and whether they use GPUs, and starts them."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

import ray

from cluster.build.model import WORKER_BYTES
from cluster.build.plan import GPU_THREADS
from cluster.runtime.nodes import survey_nodes
from cluster.runtime.progress import every
from cluster.runtime.tasks import call
from cluster.runtime.worker_pool import NOTICE_SECONDS, PoolSize, RayWorkers, result_of
from latefleet.api.errors import Unavailable
from latefleet.devices import choose_device

MAX_THREADS = 16  # more threads than this mostly wait for the GIL
GPU_SHARE = 1.0
_CPU_WORKERS_PER_GPU = 16  # which tokenise several times as fast as it encodes
_UNITS_PER_CPU_WORKER = 16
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
    return replace(size, threads=GPU_THREADS, training_threads=1, gpus=gpus)


def cpus_beside_gpus(free: Nodes, units: int, gpus: PoolSize) -> PoolSize:
    """The workers that read, tokenise, sample and assemble, while others use the GPUs.

    None is left waiting for room, or it could take the CPU of a GPU's worker that restarts.
    """
    spare = cpu_pool_size(free, 2**30, WORKER_BYTES, threaded=False)
    memory = sum(node.get("memory", 0) for node in free) - gpus.processes * gpus.memory
    fitting = min(spare.processes - gpus.processes, int(memory // WORKER_BYTES))
    wanted = min(_CPU_WORKERS_PER_GPU * gpus.processes, -(-units // _UNITS_PER_CPU_WORKER))
    return replace(spare, processes=max(0, min(fitting, wanted)))


def start_pool(
    device: str,
    units: int,
    memory: int,
    is_shared: bool,
    encodes: bool,
    note: Callable[[str], None],
) -> RayWorkers:
    """cuda waits for a GPU, which an autoscaler sees as demand. auto takes only free ones."""
    size = None if device == "cpu" else gpu_pool_size(_nodes(), units, memory)
    if size is None and device == "cuda":
        size = _await_gpu(units, memory, note)
    if size is not None:
        beside = cpus_beside_gpus([node.free for node in survey_nodes().values()], units, size)
        with ExitStack() as stack:
            workers = stack.enter_context(closing(RayWorkers(size, units, note, is_shared)))
            if is_shared:
                call(workers, bool, on_device=True)  # or the others could take its CPU
            workers.add_cpu_workers(beside)
            # Ray counts GPUs whether or not torch can use them. The driver has asked for its own.
            is_checked = device == "cuda" and not is_shared
            if is_checked or call(workers, choose_device, device, on_device=True) == "cuda":
                note(f"Building on GPUs; workers: {size.processes}")
                stack.pop_all()
                return workers
    # A shared cluster gets one-CPU workers, since those fit wherever a CPU is free.
    size = cpu_pool_size(_nodes(), units, memory, threaded=not (is_shared or encodes))
    return RayWorkers(size, units, note, is_shared)


def _nodes() -> Nodes:
    return [n.total | {"GPU": n.free.get("GPU", 0.0)} for n in survey_nodes().values()]


def _await_gpu(units: int, memory: int, note: Callable[[str], None]) -> PoolSize:
    task = ray.remote(num_cpus=1, num_gpus=GPU_SHARE, max_calls=1)(choose_device)
    with every(NOTICE_SECONDS, lambda: note("waiting for Ray to offer a GPU and a CPU")):
        if not ray.wait([answer := task.remote("cuda")], timeout=GPU_NODE_SECONDS)[0]:
            raise Unavailable(
                f"no worker started on a GPU within {GPU_NODE_SECONDS:g} s; `ray status` shows "
                "what holds them. Free one, let the autoscaler add one, or use --device cpu"
            )
    result_of(answer)
    # By the nodes' totals, since the survey may still show that task's share as taken.
    least = PoolSize(1, GPU_THREADS, memory + _TORCH_BYTES, 1, GPU_SHARE)
    return gpu_pool_size([n.total for n in survey_nodes().values()], units, memory) or least
