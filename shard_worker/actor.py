"""The Ray actor that runs one replica of a shard. Queries reach it by gRPC, not through Ray."""

import gc
import sys
import threading
from dataclasses import dataclass

import ray

from latefleet.api.status import ShardStatus
from shard_worker.rpc.secret import Secret

_SWITCH_SECONDS = 0.0005  # so that searches get the GIL often while new segments load


@dataclass(frozen=True, slots=True)
class ShardConfig:
    index: str
    number: int
    shards: int
    device: str
    gpu_share: float  # of one GPU; 0 on a CPU
    secret: Secret


class ShardActor:
    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def load(self, config: ShardConfig) -> tuple[str, ShardStatus, str]:
        """Loads, warms and serves the shard. Returns its address, its status and its GPU's id."""
        # Imported here, so that a process that only holds a handle does not load the kernels.
        from latefleet.index.reader import Index
        from latefleet.index.updates.cleanup import keep_cache_trimmed
        from shard_worker.cache import ShardCache, report
        from shard_worker.rpc.service import serve_shard
        from shard_worker.shard import Shard

        index = Index.open(config.index)
        cache = ShardCache(
            index, config.number, config.shards, config.device, config.gpu_share, Shard.warm
        )
        if (
            cache.newest.device != "cpu"
        ):  # so that a huge query cannot starve the GPU's other shards
            import torch

            torch.cuda.set_per_process_memory_fraction(float(config.gpu_share))
        keep_cache_trimmed(index.store, threading.Event())
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # or full collections would walk every imported module in mid-search
        self._server, address = serve_shard(cache, ray.util.get_node_ip_address(), config.secret)
        return address, report(cache), "".join(map(str, ray.get_gpu_ids()))
