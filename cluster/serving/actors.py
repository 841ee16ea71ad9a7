"""A service's specification, and the calls that start, find and poll its Ray actors."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.serving.layout import Layout
from coordinator.actor import CoordinatorPlan
from latefleet.api.errors import LatefleetError, Unavailable

NAMESPACE = "latefleet"
_ANSWER_SECONDS = 10.0
# Left alone, glibc returns a batch's buffers to the system, and the next batch faults them in.
_KEEP_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_ARENA_MAX": "2",
}


@dataclass(frozen=True, slots=True)
class ServiceSpec:
    """All that a controller needs to run a service, and to take it over after a restart."""

    name: str
    prefix: str  # of its actors' names
    detached: bool
    index: str
    layout: Layout  # to start with
    device: str
    coordinator: CoordinatorPlan
    coordinators: int  # each with its own address
    encoder_threads: int  # 0 uses all the cores of the coordinator's node
    launch_node: str  # the id of the node that `serve` ran on
    shard_cpus: float
    gpu_share: float  # of each replica; 0 divides the free GPUs
    reserves_vectors: bool  # whether a replica reserves memory for its mapped files too
    wait_seconds: float  # for the autoscaler to add a node, when none has room
    coordinator_resource: str | None = None  # each node that offers it runs one coordinator
    is_supervised: bool = False  # nobody waits for it to start, so it outlasts a lost process
    requires_gpus: bool = False  # whether an actor that cannot use its share of a GPU fails

    @property
    def coordinator_processes(self) -> int:
        return self.coordinators * self.coordinator.options.process.total

    def device_for(self, gpu_share: float) -> str:
        """auto lets an actor use the CPU if its torch cannot use the GPU that Ray gave it."""
        if not gpu_share:
            return "cpu"
        return "cuda" if self.requires_gpus else self.device


def start_actor(
    kind: type,
    spec: ServiceSpec,
    role: str,
    *arguments: Any,
    node: str | None,
    threads: int = 1,
    pinned: bool = False,
    **resources: float,
) -> tuple[str, Any]:
    """Returns its name and handle. Unless `pinned`, Ray picks another node if `node` has gone."""
    name = f"{spec.prefix}{role}/{uuid.uuid4().hex[:8]}"
    # Left alone, Ray lowers its workers' priority and gives each one thread.
    environment = {"RAY_worker_niceness": "0", "OMP_NUM_THREADS": str(threads)} | _KEEP_HEAP
    remote: Any = ray.remote(kind).options(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached" if spec.detached else None,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, not pinned) if node else "SPREAD",
        enable_task_events=False,  # or Ray would keep a record of every poll
        runtime_env={"env_vars": environment},
        # Actors that each reserve a core never all start on a small machine.
        **{"num_cpus": 0} | resources,  # type: ignore[arg-type]
    )
    return name, remote.remote(*arguments)


def find_actors(prefix: str) -> dict[str, Any]:
    """The actors that are alive or starting, by name."""
    found = {}
    for entry in ray.util.list_named_actors(all_namespaces=True):
        if entry["namespace"] == NAMESPACE and entry["name"].startswith(prefix):  # type: ignore[index]
            with suppress(ValueError):  # it has just ended
                found[entry["name"]] = ray.get_actor(entry["name"], NAMESPACE)  # type: ignore[index]
    return found


def has_ended(pending: ray.ObjectRef) -> bool:
    return bool(ray.wait([pending], timeout=0)[0])


def await_all(pending: list[ray.ObjectRef], seconds: float) -> list[ray.ObjectRef]:
    """Those of the calls that end in time."""
    return ray.wait(pending, num_returns=len(pending), timeout=seconds)[0] if pending else []


def answers(actors: Mapping[str, Any], method: str) -> dict[str, Any]:
    """What `method` returns, by the actor's name. Dead and silent actors are left out."""
    asked = {name: getattr(actor, method).remote() for name, actor in actors.items()}
    ended, found = await_all(list(asked.values()), _ANSWER_SECONDS), {}
    for name, pending in asked.items():
        with suppress(LatefleetError):
            if pending in ended:
                found[name] = call_result(pending)
    return found


def call_result(pending: ray.ObjectRef) -> Any:
    try:
        return ray.get(pending)
    except RayTaskError as error:
        if isinstance(error.cause, LatefleetError):
            raise error.cause from None
        raise LatefleetError(f"an actor failed: {error}") from None
    except RayError as error:
        raise Unavailable(
            f"its process ended ({type(error).__name__}); if that goes on, check for free memory"
        ) from None
