"""The process that Ray places and restarts for one shard. Queries do not pass through Ray."""

import gc
from dataclasses import dataclass, field

import ray

from latefleet.index.layout import DocumentRange


@dataclass(frozen=True, slots=True)
class ShardPlan:
    """All that a restart needs to load the same shard again."""

    index: str
    generation: int
    number: int
    ranges: tuple[DocumentRange, ...]
    device: str
    gpu_share: float  # of one GPU; 0 on a CPU
    secret: str = field(repr=False)


class ShardActor:
    def __init__(self, plan: ShardPlan) -> None:
        self._plan = plan
        self._address: str | None = None

    def address(self) -> str:
        """Loads and warms the shard on the first call of this process, then says where it is.

        Ray would report an error in `__init__` as a death, and would not restart the actor.
        """
        if self._address is None:
            # Imported here, so that a process that only holds a handle does not load the kernels.
            from latefleet.index.reader import Index
            from shard_worker.service import serve_shard
            from shard_worker.shard import Shard

            plan = self._plan
            index = Index.open(plan.index, plan.generation)
            shard = Shard(index, plan.ranges, plan.device, plan.gpu_share)
            if shard.device != "cpu":  # so that a huge query fails alone, not its GPU's neighbours
                import torch

                torch.cuda.set_per_process_memory_fraction(float(plan.gpu_share))
            shard.warm()
            gc.freeze()  # or full collections would walk every imported module in mid-search
            self._server, self._address = serve_shard(
                shard, plan.number, plan.generation, ray.util.get_node_ip_address(), plan.secret
            )
        return self._address
