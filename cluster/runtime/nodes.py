"""Surveys Ray's nodes, and makes the other calls for which Ray has no public API.

This is the only module that imports Ray's private modules, so check it when Ray is upgraded.
"""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

import ray
from ray._private import ray_constants
from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._private.state import available_resources_per_node
from ray._private.thirdparty import pynvml
from ray._raylet import Config  # type: ignore[attr-defined]
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ANSWER_SECONDS = 20.0


class Node(NamedTuple):
    """Resources go by Ray's names (CPU, GPU, memory). One that is used up may be left out."""

    address: str
    total: dict[str, float]
    free: dict[str, float]  # not reserved by any task or actor


def survey_nodes() -> dict[str, Node]:
    """The nodes that are alive, by id."""
    free = available_resources_per_node()
    return {
        node_id: Node(node["NodeManagerAddress"], node["Resources"], dict(free[node_id]))
        for node in ray.nodes()
        if node["Alive"] and (node_id := node["NodeID"]) in free
    }


def smallest_gpu_bytes(nodes: Mapping[str, Node]) -> float:
    """The memory of the nodes' smallest GPU, which Ray does not report. inf if none tells it."""
    named = {name for name, node in nodes.items() if node.total.get("GPU")}
    own = {ray.get_runtime_context().get_node_id()}  # which needs no new process
    task = ray.remote(num_cpus=0)(_own_gpu_bytes)
    places = (NodeAffinitySchedulingStrategy(name, True) for name in named - own)
    asked = [task.options(scheduling_strategy=place).remote() for place in places]
    ended = ray.wait(asked, num_returns=len(asked), timeout=_ANSWER_SECONDS)[0] if asked else []
    return min([_own_gpu_bytes() if named & own else inf, *ray.get(ended)])


def _own_gpu_bytes() -> float:
    try:
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return min((pynvml.nvmlDeviceGetMemoryInfo(gpu).total for gpu in gpus), default=inf)
    except pynvml.NVMLError:  # no driver, or a GPU that does not say
        return inf


def reread_environment() -> None:
    """Applies a private Ray's settings even if Ray was imported, and read them, too early."""
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    Config.initialize("")


def hide_worker_logs() -> None:
    """Stops Ray from copying its workers' output to this process's."""
    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")


def jobs_client(url: str, timeout: float) -> Any:
    """Ray's JobSubmissionClient, with a timeout on every request, for which it has no option."""
    from ray.job_submission import JobSubmissionClient  # slow to import

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            options.setdefault("timeout", timeout)
            return super()._do_request(*arguments, **options)

    return Client(url)
