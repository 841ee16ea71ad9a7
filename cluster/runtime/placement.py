"""Divides Ray's GPUs among the actors of a cluster."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.runtime.nodes import survey_nodes
from latefleet.api.errors import InvalidArgument

ENCODER_SHARE = 0.05
AUTO_SHARDS_PER_GPU = 4  # each has a CUDA context of its own, and only one runs at a time
PLACEMENT_SECONDS = 120
_WHOLE = 10_000  # Ray counts a resource in ten-thousandths


class GpuShare(NamedTuple):
    """A replica's fractions of one GPU. Both are 0 on a CPU."""

    reserved: float = 0.0  # from Ray
    memory: float = 0.0  # the most that it may take, if that is free


class Running(NamedTuple):
    """A replica that the service has on a GPU."""

    node: str
    gpu: str  # its id on that node
    reserved: float
    stays: bool  # whether the next layout keeps it


@dataclass(slots=True)
class _Gpu:
    """In Ray's units."""

    free: int = 0
    held: int = 0  # by the service's replicas
    staying: int = 0  # how many of those the next layout keeps


def free_gpus() -> dict[str, float]:
    """By node id, the GPUs that no job has reserved. A number may be fractional."""
    return {node_id: node.free.get("GPU", 0.0) for node_id, node in survey_nodes().items()}


def encoder_share(processes: int) -> float:
    """Of a GPU, for each of a coordinator's processes."""
    return round(ENCODER_SHARE * _WHOLE) // processes / _WHOLE


def check_gpus(device: str, free: Mapping[str, float]) -> None:
    if device == "cuda" and not any(free.values()):
        raise InvalidArgument(
            "--device cuda needs a GPU, and Ray reports none free; add a node that has one, end "
            "the jobs that hold them, or use --device cpu"
        )


def divide_gpus(
    device: str,
    replicas: int,
    free: Mapping[str, float],
    encoder_node: str | None,
    need: float,
    running: Sequence[Running] = (),
) -> list[GpuShare]:
    """The share of each new replica, which takes `need` of a GPU's memory when it has loaded.

    The shares are equal, so that all fit in whatever order Ray packs them.
    """
    check_gpus(device, free)
    if device == "cpu" or not replicas:
        return [GpuShare()] * replicas
    gpus = _estimate_gpus(free, running)
    has_encoder = encoder_node is not None and free.get(encoder_node, 0) >= ENCODER_SHARE
    # Ray chooses the encoder's GPU, so every one leaves room for it, unless it is known which.
    is_counted = len(gpus) == 1 and gpus[0].held
    encoder = round(ENCODER_SHARE * _WHOLE) if has_encoder and not is_counted else 0
    rooms = [max(0, gpu.free - encoder) for gpu in gpus]
    least = (_WHOLE - encoder) // AUTO_SHARDS_PER_GPU if device == "auto" else 1
    shares = {max(least, room // n) for room in set(rooms) for n in range(1, replicas + 1)}
    fitting, most = max(
        (min(replicas, sum(room // share for room in rooms)), share) for share in shares | {least}
    )
    is_cramped = need * _WHOLE > most and any(gpu.held and gpu.free >= most for gpu in gpus)
    if is_cramped or (device == "cuda" and fitting < replicas):
        raise InvalidArgument(
            f"--device cuda cannot divide {sum(free.values()):g} free GPUs among {replicas} "
            "shards; use fewer shards, or --device auto"
        )
    on_cpus = [GpuShare()] * (replicas - fitting)
    if not fitting:
        return on_cpus
    reserved = _least_reservation(gpus, fitting, min(most, max(1, round(need * _WHOLE))), most)
    packed = zip(gpus, _pack(gpus, fitting, reserved), strict=True)
    memory = min((gpu.free + gpu.held - encoder) // (n + gpu.staying) for gpu, n in packed if n)
    return [GpuShare(reserved / _WHOLE, max(memory, reserved) / _WHOLE)] * fitting + on_cpus


def _least_reservation(gpus: list[_Gpu], replicas: int, least: int, most: int) -> int:
    """The smallest that spreads the replicas as well as any does. The rest is room to scale."""

    def busiest(share: int) -> int:
        packed = zip(gpus, _pack(gpus, replicas, share), strict=True)
        return max(n + gpu.staying for gpu, n in packed if n)

    # Each is just too large for one more to fit on some GPU.
    sizes = {room // n + 1 for room in {gpu.free for gpu in gpus} for n in range(1, replicas + 2)}
    shares = sorted({min(max(size, least), most) for size in sizes if size > 1} | {most})
    return min(shares, key=busiest)


def _pack(gpus: list[_Gpu], replicas: int, share: int) -> list[int]:
    """How many each GPU gets. Ray gives a fraction to the fullest GPU that has room for it."""
    counts = []
    for gpu in gpus:
        counts.append(min(replicas, gpu.free // share))
        replicas -= counts[-1]
    return counts


def _estimate_gpus(free: Mapping[str, float], running: Sequence[Running]) -> list[_Gpu]:
    """Fullest first. Of what others hold, Ray reports only a node's sum."""
    gpus = []
    for node, unreserved in free.items():
        own: dict[str, _Gpu] = defaultdict(_Gpu)
        for each in running:
            if each.node == node:
                own[each.gpu].held += round(each.reserved * _WHOLE)
                own[each.gpu].staying += each.stays
        left = round(unreserved * _WHOLE)
        for gpu in own.values():
            gpu.free = min(left, max(0, _WHOLE - gpu.held))
            left -= gpu.free
        whole, rest = divmod(left, _WHOLE)
        gpus += [*own.values(), *(_Gpu(_WHOLE) for _ in range(whole)), _Gpu(rest)]
    return sorted((gpu for gpu in gpus if gpu.free or gpu.held), key=lambda gpu: gpu.free)
