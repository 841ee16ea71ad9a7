"""Chooses a shard's device, and loads its back end there."""

import logging
from typing import TYPE_CHECKING

from latefleet.api.errors import InvalidArgument
from latefleet.devices import choose_device
from latefleet.index.reader import Index
from shard_worker.cascade import Backend
from shard_worker.documents.document_map import DocumentMap

if TYPE_CHECKING:
    from shard_worker.cuda.device import Device


def open_backend(
    document_map: DocumentMap, index: Index, device: str, gpu_share: float
) -> tuple[Backend, str]:
    """The back end, and what `status` shows as its device."""
    if (gpu := _open_gpu(device, gpu_share)) is None:
        from shard_worker.cpu.backend import CpuBackend

        return CpuBackend(document_map), "cpu"
    from shard_worker.cuda.loading import load
    from shard_worker.cuda.memory import Extent
    from shard_worker.cuda.overlay import Segments

    backend, tier = load(document_map, Extent(index.documents, index.vectors), gpu)
    return Segments(backend), f"cuda ({tier.value})"


def _open_gpu(device: str, share: float) -> "Device | None":
    if choose_device(device) == "cpu":
        return None
    from shard_worker.cuda.device import Gpu

    try:
        return Gpu(share)
    except InvalidArgument as error:
        if device != "auto":
            raise
        logging.getLogger(__name__).warning("using the CPU, since %s", error)
        return None
