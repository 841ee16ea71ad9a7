"""Chooses the number of training workers, and runs them on Ray Train."""

import os
import socket
import uuid
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from textwrap import shorten

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from cluster.runtime.nodes import hide_worker_logs, survey_nodes
from cluster.runtime.placement import check_gpus, free_gpus
from cluster.training.settings import Resources, TrainingPlan
from latefleet.api.errors import InvalidArgument, LatefleetError, Unavailable
from latefleet.devices import choose_device

_MAX_THREADS = 16
_REASON_CHARACTERS = 400
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True, slots=True)
class Scaling:
    workers: int
    threads: int
    on_gpus: bool


def choose_scaling(nodes: list[dict[str, float]], resources: Resources, batch_size: int) -> Scaling:
    """By default a worker for each free GPU, and without any, one on the largest node."""
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    gpus = sum(int(min(node.get("GPU", 0), node["CPU"])) for node in nodes)
    if resources.device == "cuda" or (resources.device == "auto" and gpus):
        workers = resources.workers or max(1, min(gpus, batch_size))
        if workers <= gpus:
            return Scaling(workers, 1, on_gpus=True)
        raise InvalidArgument(
            f"{workers} workers need a GPU each, and Ray has {gpus} free; lower --workers, or use "
            "--device cpu"
        )
    workers = resources.workers or 1
    for threads in range(_MAX_THREADS, 0, -1):
        if sum(node["CPU"] // threads for node in nodes) >= workers:
            return Scaling(workers, threads, on_gpus=False)
    cpus = sum(int(node["CPU"]) for node in nodes)
    raise InvalidArgument(
        f"{workers} workers need a CPU each, and Ray has {cpus} free; lower --workers"
    )


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its neighbours' GPUs


class _BackendConfig(BackendConfig):
    """Replaces Ray Train's torch back end, which opens an unprotected port on every interface."""

    backend_cls = _Backend


def run_on_ray(plan: TrainingPlan, resources: Resources) -> None:
    """Returns when the workers have ended. Ray must be connected."""
    # Ray Train logs its every move, and without a dashboard a warning each second.
    hide_worker_logs()
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a process we do not use
    check_gpus(resources.device, free_gpus())
    if resources.ray_address is None and any(free_gpus().values()):
        # Ray counts GPUs whether or not torch can use them.
        resources = replace(resources, device=choose_device(resources.device))
    nodes = [node.free for node in survey_nodes().values()]
    scaling = choose_scaling(nodes, resources, plan.recipe.batch_size)
    rendezvous = (plan.folder.path / f"{uuid.uuid4().hex}.tmp").as_uri()
    trainer = DataParallelTrainer(
        partial(_work, plan, resources, scaling, rendezvous),
        backend_config=_BackendConfig(),
        scaling_config=ScalingConfig(
            num_workers=scaling.workers,
            use_gpu=scaling.on_gpus,
            resources_per_worker={"CPU": scaling.threads},
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name="ray",
            storage_path=str(plan.folder.path),
            # By default it would wait for ever for resources that another job has taken.
            failure_config=FailureConfig(controller_failure_limit=1, max_preemption_failures=0),
        ),
    )
    try:
        trainer.fit()
    except SystemExit:  # from the SIGINT handler that `fit` installs
        raise KeyboardInterrupt from None
    except ray.train.TrainingFailedError as error:
        raise _explained(error) from error


def _explained(error: Exception) -> Exception:
    """Shortens Ray's error, which holds a traceback from every worker."""
    failures = getattr(error, "worker_failures", {})
    for cause in failures.values():
        if isinstance(cause, LatefleetError | OSError):
            return cause
    reasons = [
        f"worker {rank}: {type(cause).__name__}: {shorten(str(cause), _REASON_CHARACTERS)}"
        for rank, cause in failures.items()
    ]
    advice = "Run the same command again to resume; a lower --batch-size needs less memory"
    return Unavailable("\n".join(["training stopped", *(reasons or [str(error)]), advice]))


def _work(plan: TrainingPlan, resources: Resources, scaling: Scaling, rendezvous: str) -> None:
    import torch

    from cluster.training.loop import work
    from cluster.training.process_group import ProcessGroup

    torch.set_num_threads(scaling.threads)
    device = torch.device("cpu")
    if scaling.on_gpus:
        from ray.train.torch import get_device

        choose_device("cuda")
        torch.cuda.set_device(device := get_device())
    rank = ray.train.get_context().get_world_rank()
    group = ProcessGroup(rank, scaling.workers, device, resources.precision)
    if group.size > 1:
        if resources.ray_address is None:
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(
            backend, rendezvous, _COLLECTIVE_TIMEOUT, group.size, group.rank
        )
    work(plan, group)
