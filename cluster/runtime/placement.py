"""Divides Ray's GPUs among the actors of a cluster."""

from collections.abc import Mapping
from typing import Any

import ray

from cluster.runtime.nodes import survey_nodes
from latefleet.api.errors import InvalidArgument, Unavailable

ENCODER_SHARE = 0.05
AUTO_SHARDS_PER_GPU = 4  # each has a CUDA context of its own, and only one runs at a time
PLACEMENT_SECONDS = 120
_WHOLE = 10_000  # Ray counts a resource in ten-thousandths


def free_gpus() -> dict[str, float]:
    """By node id, the GPUs that no job has reserved. A number may be fractional."""
    return {node_id: node.free.get("GPU", 0.0) for node_id, node in survey_nodes().items()}


def check_gpus(device: str, free: Mapping[str, float]) -> None:
    if device == "cuda" and not any(free.values()):
        raise InvalidArgument(
            "--device cuda needs a GPU, and Ray reports none free; add a node that has one, end "
            "the jobs that hold them, or use --device cpu"
        )


def divide_gpus(
    device: str, replicas: int, free: Mapping[str, float], encoder_node: str | None
) -> list[float]:
    """Each replica's share of a GPU, given the `free` GPUs of each node. 0 means the CPU.

    The shares are equal, so that all fit in whatever order Ray packs them.
    """
    check_gpus(device, free)
    if device == "cpu":
        return [0.0] * replicas
    has_encoder = encoder_node is not None and free.get(encoder_node, 0) >= ENCODER_SHARE
    # Ray chooses the encoder's GPU, so every one leaves room for it.
    reserved = round(ENCODER_SHARE * _WHOLE) if has_encoder else 0
    rooms = [max(0, room - reserved) for gpus in free.values() for room in _room_per_gpu(gpus)]
    least = (_WHOLE - reserved) // AUTO_SHARDS_PER_GPU if device == "auto" else 1
    shares = {max(least, room // n) for room in set(rooms) for n in range(1, replicas + 1)}
    fitting, share = max(
        (min(replicas, sum(room // share for room in rooms)), share) for share in shares | {least}
    )
    if device == "cuda" and fitting < replicas:
        raise InvalidArgument(
            f"--device cuda cannot divide {sum(free.values()):g} free GPUs among {replicas} "
            "shards; use fewer shards, or --device auto"
        )
    return [share / _WHOLE] * fitting + [0.0] * (replicas - fitting)


def _room_per_gpu(gpus: float) -> list[int]:
    """What is free on each GPU of a node, in Ray's units. A share cannot span two GPUs."""
    whole, rest = divmod(round(gpus * _WHOLE), _WHOLE)
    return [_WHOLE] * whole + [rest]


def await_placement(actors: list[Any]) -> None:
    """Gives up after a time, since another job may have taken a GPU that was counted as free."""
    started = [actor.__ray_ready__.remote() for actor in actors]
    _, waiting = ray.wait(started, num_returns=len(started), timeout=PLACEMENT_SECONDS)
    if waiting:
        raise Unavailable(
            f"Ray found no GPU for {len(waiting)} of the actors within {PLACEMENT_SECONDS} s; "
            "`ray status` shows what holds them. Free them, or use --device cpu"
        )
