"""All that a controller needs to run a service, and to take it up again after a restart."""

from dataclasses import dataclass

from cluster.serving.layout import Layout
from coordinator.actor import CoordinatorPlan


@dataclass(frozen=True, slots=True)
class ServiceSpec:
    name: str
    prefix: str  # of its actors' names
    detached: bool
    index: str
    layout: Layout  # to start with
    device: str
    coordinator: CoordinatorPlan
    coordinators: int
    encoder_threads: int  # 0 uses all the cores of the coordinator's node
    launch_node: str  # the id of the node that `serve` ran on
    shard_cpus: float
    gpu_share: float  # of each replica; 0 divides the free GPUs
    reserves_vectors: bool  # whether a replica reserves memory for its mapped files too
    wait_seconds: float  # for the autoscaler to add a node, when none has room

    def device_for(self, gpu_share: float) -> str:
        """With a share of a GPU, auto still lets an actor use the CPU if its torch has no CUDA."""
        return self.device if gpu_share else "cpu"
