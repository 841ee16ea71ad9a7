"""Surveys Ray's nodes, and makes the other calls for which Ray has no public API.

This is the only module that imports Ray's private modules, so check it when Ray is upgraded.
"""

from typing import Any, NamedTuple

import ray
from ray._private import ray_constants
from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._private.state import available_resources_per_node
from ray._raylet import Config  # type: ignore[attr-defined]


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
