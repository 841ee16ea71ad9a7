"""Chooses how many processes a coordinator runs as, when the user has not said."""

import sys

from cluster.measured import COORDINATOR_BYTES, GPU_ENCODER_BYTES, MODEL_BYTES
from cluster.runtime.nodes import Node
from cluster.runtime.placement import ENCODER_SHARE

# A search takes the shards about three times the CPU time that it takes the coordinator.
_CORES_EACH = 4
_MOST = 8
_SHARE_OF_MEMORY = 0.25


def choose_processes(node: Node, has_model: bool, gpu_bytes: float) -> int:
    """`gpu_bytes` is the memory of the GPU that encodes queries, or inf if none does."""
    if sys.platform != "linux":  # other systems give all of a port's connections to one process
        return 1
    by_cores = node.total.get("CPU", 0) // _CORES_EACH
    memory = _SHARE_OF_MEMORY * node.free.get("memory", 0)
    by_memory = memory // (COORDINATOR_BYTES + has_model * MODEL_BYTES)
    by_gpu = ENCODER_SHARE * gpu_bytes / GPU_ENCODER_BYTES if has_model else _MOST
    return int(max(1, min(by_cores, by_memory, by_gpu, _MOST)))
