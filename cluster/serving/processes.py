"""Chooses how many processes a coordinator runs as, when the user has not said."""

import sys

from cluster.measured import COORDINATOR_BYTES, MODEL_BYTES
from cluster.runtime.nodes import Node

# A search takes the shards about three times the CPU time that it takes the coordinator.
_CORES_EACH = 4
_MOST = 8
_SHARE_OF_MEMORY = 0.25


def choose_processes(node: Node, has_model: bool, device: str) -> int:
    if sys.platform != "linux":  # other systems give all of a port's connections to one process
        return 1
    if has_model and device != "cpu" and node.total.get("GPU"):
        return 1  # a GPU keeps room for one encoder, and the others would encode on the CPU
    by_cores = node.total.get("CPU", 0) // _CORES_EACH
    memory = _SHARE_OF_MEMORY * node.free.get("memory", 0)
    by_memory = memory // (COORDINATOR_BYTES + has_model * MODEL_BYTES)
    return int(max(1, min(by_cores, by_memory, _MOST)))
