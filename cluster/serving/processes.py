"""Chooses how many processes a coordinator runs as, when the user has not said."""

import sys

from cluster.runtime.nodes import Node

# A search takes the shards about three times the CPU time that it takes the coordinator.
_CORES_EACH = 4
_MOST = 8
_BYTES_EACH, _MODEL_BYTES = 2**29, 3 * 2**29  # each process loads a copy of the model
_SHARE_OF_MEMORY = 0.25


def choose_processes(node: Node, has_model: bool, device: str) -> int:
    if sys.platform != "linux":  # other systems give all of a port's connections to one process
        return 1
    if has_model and device != "cpu" and node.total.get("GPU"):
        return 1  # a GPU keeps room for one encoder, and the others would encode on the CPU
    by_cores = node.total.get("CPU", 0) // _CORES_EACH
    memory = _SHARE_OF_MEMORY * node.free.get("memory", 0)
    return int(max(1, min(by_cores, memory // (_BYTES_EACH + has_model * _MODEL_BYTES), _MOST)))
