"""Where the actors of a cluster run, and on what."""

import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from coordinator.actor import CoordinatorActor, CoordinatorPlan
from shard_worker.actor import ShardActor, ShardPlan


def choose_device(requested: str) -> str:
    """The device that shards use for `--device`."""
    return "cpu" if requested == "auto" else requested


def place_shard(plan: ShardPlan, name: str) -> Any:
    # One search uses one thread; a shard is parallel across searches.
    return _restartable(ShardActor, threads=1, strategy="SPREAD", name=name).remote(plan)


def place_coordinator(plan: CoordinatorPlan) -> Any:
    """On this machine, whose address and model folder the plan names."""
    node = ray.get_runtime_context().get_node_id()
    resources = next(entry["Resources"] for entry in ray.nodes() if entry["NodeID"] == node)
    # Ray's count respects a container's limit, but a head may be set to offer none.
    cores = int(os.environ.get("OMP_NUM_THREADS") or resources.get("CPU") or os.cpu_count() or 1)
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    return _restartable(CoordinatorActor, threads=cores, strategy=here).remote(plan)


def _restartable(actor: type, threads: int, strategy: Any, name: str | None = None) -> Any:
    # Left alone, Ray lowers its workers' priority and gives each one thread.
    environment = {"RAY_worker_niceness": "0", "OMP_NUM_THREADS": str(threads)}
    return ray.remote(actor).options(
        name=name,
        num_cpus=0,  # actors that each reserve a core never all start on a small machine
        max_restarts=-1,
        scheduling_strategy=strategy,
        runtime_env={"env_vars": environment},
    )
