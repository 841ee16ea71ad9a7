"""Divides Ray's GPUs among the actors of a cluster."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ray

from cluster.runtime.nodes import survey_nodes
from latefleet.api.errors import InvalidArgument, Unavailable

ENCODER_SHARE = 0.05
AUTO_SHARDS_PER_GPU = 4  # each has a CUDA context of its own, and they take turns
PLACEMENT_SECONDS = 120
_WHOLE = 10_000  # Ray counts resources in these parts


class DeviceAssignment(NamedTuple):
    device: str  # on a GPU, auto lets the actor use the CPU if its torch cannot use that GPU
    gpu_share: float


ON_CPU = DeviceAssignment("cpu", 0.0)


def free_gpus() -> dict[str, float]:
    """By node id: those that no other job has reserved, whole or in part."""
    return {node_id: node.free.get("GPU", 0.0) for node_id, node in survey_nodes().items()}


def check_gpus(device: str, free: Mapping[str, float]) -> None:
    if device == "cuda" and not any(free.values()):
        raise InvalidArgument(
            "--device cuda needs a GPU, and Ray reports none free; add a node that has one, end "
            "the jobs that hold them, or use --device cpu"
        )


def assign_devices(
    device: str, shards: int, free: Mapping[str, float], encoder_node: str | None
) -> tuple[DeviceAssignment, list[DeviceAssignment]]:
    """The encoder's assignment and each shard's, given the `free` GPUs of each node.

    Shards get equal shares, so that all fit in whatever order Ray packs them.
    """
    check_gpus(device, free)
    if device == "cpu":
        return ON_CPU, [ON_CPU] * shards
    has_encoder = encoder_node is not None and free.get(encoder_node, 0) >= ENCODER_SHARE
    encoder = DeviceAssignment(device, ENCODER_SHARE) if has_encoder else ON_CPU
    # Ray chooses the encoder's GPU, so every one leaves room for it.
    reserved = round(encoder.gpu_share * _WHOLE)
    rooms = [max(0, room - reserved) for gpus in free.values() for room in _rooms(gpus)]
    least = (_WHOLE - reserved) // AUTO_SHARDS_PER_GPU if device == "auto" else 1
    shares = {max(least, room // n) for room in set(rooms) for n in range(1, shards + 1)}
    devices = {
        share: min(shards, sum(room // share for room in rooms)) for share in shares | {least}
    }
    share = max(devices, key=lambda share: (devices[share], share))
    if device == "cuda" and devices[share] < shards:
        raise InvalidArgument(
            f"--device cuda cannot divide {sum(free.values()):g} free GPUs among {shards} shards; "
            "use fewer shards, or --device auto"
        )
    on_gpus = [DeviceAssignment(device, share / _WHOLE)] * devices[share]
    return encoder, on_gpus + [ON_CPU] * (shards - len(on_gpus))


def _rooms(gpus: float) -> list[int]:
    """A node's free GPUs one by one, in Ray's parts: a share never spans two."""
    whole, rest = divmod(round(gpus * _WHOLE), _WHOLE)
    return [_WHOLE] * whole + [rest]


def await_placement(actors: list[Any]) -> None:
    """Ray would wait for ever for a GPU that another job has taken since it was counted."""
    started = [actor.__ray_ready__.remote() for actor in actors]
    _, waiting = ray.wait(started, num_returns=len(started), timeout=PLACEMENT_SECONDS)
    if waiting:
        raise Unavailable(
            f"Ray found no GPU for {len(waiting)} of the actors within {PLACEMENT_SECONDS} s; "
            "`ray status` shows what holds them. Free them, or use --device cpu"
        )
