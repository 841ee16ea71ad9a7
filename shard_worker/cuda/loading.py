"""Copies a shard from its mapped files to a device."""

import fcntl
from functools import partial

import numpy as np
import psutil
import torch

from latefleet.index.derived.id_order import sort_ids
from shard_worker.cuda.backend import CudaBackend
from shard_worker.cuda.device import Device
from shard_worker.cuda.memory import Extent, Tier, plan_memory
from shard_worker.cuda.tables import LOAD_VECTORS, StoredVectors, Tables, make_tables
from shard_worker.documents.document_map import DocumentMap


def load(document_map: DocumentMap, index: Extent, device: Device) -> tuple[CudaBackend, Tier]:
    """`index` is the size of the whole index, for suggesting a shard count that would fit."""
    shard = Extent(document_map.rows, document_map.vectors)
    # A node's shards take turns here, so that each sees what the others have taken.
    with open(__file__, "rb") as lock, device.exclusive():
        fcntl.flock(lock, fcntl.LOCK_EX)
        host_free = psutil.virtual_memory().available
        memory = plan_memory(document_map.codebook, shard, index, device.free_bytes(), host_free)
        stored = _allocate(document_map, memory.tier, device)
    with device.exclusive():
        tables, rows = _fill(document_map, stored)
    return CudaBackend(tables, rows, device, memory.workspace), memory.tier


def load_beside(base: CudaBackend, added: DocumentMap) -> CudaBackend:
    """Recent writes, whose rows follow those of `base`. They change too often for graphs."""
    device = base.device
    with device.exclusive():
        tables, rows = _fill(added, _allocate(added, Tier.DEVICE, device), base.tables)
    rows += len(base.tables.lengths)
    return CudaBackend(tables, rows, device, base.workspace // 2, graphs=False)


def _fill(
    document_map: DocumentMap, stored: StoredVectors, beside: Tables | None = None
) -> tuple[Tables, np.ndarray]:
    """Also returns each ordinal's row."""
    _copy_vectors(document_map, stored)
    lengths = [np.diff(slice_.offsets) for slice_ in document_map.slices]
    offsets = np.concatenate([np.zeros(1, np.int64), *lengths]).cumsum()
    rows = _rows_by_id(document_map)
    return make_tables(document_map.codebook, offsets, rows, stored, beside), rows


def _rows_by_id(document_map: DocumentMap) -> np.ndarray:
    """The row of each ordinal. A GPU holds no ids, so it breaks ties by ordinal."""
    contents, lengths = [np.zeros(0, np.uint8)], [np.zeros(1, np.int64)]
    for segment, start, stop in document_map.slices:
        bounds = segment.arrays["id_offsets"][start : stop + 1]
        contents.append(segment.arrays["ids"][bounds[0] : bounds[-1]])
        lengths.append(np.diff(bounds))
    numbers = sort_ids(np.concatenate(contents), np.concatenate(lengths).cumsum())
    return document_map.rows_of(numbers.astype(np.int64)).astype(np.int32)


def _allocate(document_map: DocumentMap, tier: Tier, device: Device) -> StoredVectors:
    vectors, width = document_map.vectors, document_map.codebook.residual_bytes
    empty = partial(torch.empty, dtype=torch.uint8, device=device.where)
    residuals = device.host_bytes(vectors, width) if tier is Tier.HOST else empty((vectors, width))
    return StoredVectors(empty(vectors, dtype=torch.int32), empty((vectors, 2)), residuals)


def _copy_vectors(document_map: DocumentMap, stored: StoredVectors) -> None:
    first = 0
    for slice_ in document_map.slices:
        for target, source, dtype in zip(stored, slice_.stored, ("i4", "u1", "u1"), strict=True):
            for start in range(0, len(source), LOAD_VECTORS):
                block = torch.from_numpy(source[start : start + LOAD_VECTORS].astype(dtype))
                target[first + start : first + start + len(block)] = block
        first += len(slice_.stored.codes)
