"""The steps that workers run to make segments. Like every step, each is safe to run again."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cluster.build import quality
from cluster.build.plan import BuildPlan, blocks, group_file, recorded_group, unit_lengths
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.reading import batch_file
from cluster.build.units import Unit
from latefleet.codec.pooling import pooled_count
from latefleet.index.building import keeps_raw
from latefleet.index.manifest import SEGMENTS
from latefleet.index.segment import STRING_COLUMNS, VECTOR_COLUMNS
from latefleet.index.segment_writer import stage_segment
from latefleet.storage.groups import publish_group

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook, Compressed

QUALITY = "quality.json"


def compress_unit(plan: BuildPlan, unit: Unit) -> None:
    if not plan.work.has(unit.compressed_file):
        compress = _compressor(plan.work, plan.device)
        empty = np.empty((0, plan.dim), np.float16)
        columns = compress(empty)._asdict() | ({"raw": empty} if keeps_raw(plan.vectors) else {})
        for name, column in columns.items():
            columns[name] = np.empty((unit.vectors, *column.shape[1:]), column.dtype)
        passages = []
        for start, block in blocks(plan, unit):
            made = compress(block)._asdict() | {"raw": block}
            for name, column in columns.items():
                column[start : start + len(block)] = made[name]
            passages += quality.passages_in(block, unit.first_vector + start, plan.vectors)
        if passages:
            plan.work.save(f"passages/{unit.number:09}.npz", {"passages": passages})
        plan.work.save(unit.compressed_file, columns)
    if not plan.folders:
        plan.work.drop([unit.encoded_file])
        plan.work.store.delete_tree(plan.work.key(unit.partial_folder))


def assemble_segment(plan: BuildPlan, units: Sequence[Unit]) -> None:
    name = segment_name(units[0].segment)
    if not plan.work.has(group_file(name)):
        ncentroids = _codebook(plan.work).ncentroids
        with plan.work.staging() as staging:
            load = lru_cache(4)(lambda file, array: plan.work.load_one(file, array, staging))
            parts = [_SavedUnit(plan, unit, load) for unit in units]
            staged = stage_segment(staging, name, parts, ncentroids, keeps_raw(plan.vectors))
            plan.record_group(name, publish_group(staging, staged.group, plan.work.store, SEGMENTS))
    # The first and last batches may reach into other segments.
    batches = {unit.batch for unit in units} - {units[0].batch, units[-1].batch}
    plan.work.drop([*(unit.compressed_file for unit in units), *map(batch_file, batches)])


def measure_quality(plan: BuildPlan) -> None:
    files = sorted(plan.work.files("passages"))
    given = np.concatenate([plan.work.load(file)["passages"] for file in files])
    compressed = _compressor(plan.work, plan.device)(given.reshape(-1, plan.dim))
    stored = _codebook(plan.work).decompress(compressed).reshape(given.shape)
    plan.work.save_json(QUALITY, asdict(quality.measure(given.astype(np.float32), stored)))


def segment_name(number: int) -> str:
    return f"segment-{number}"


class _SavedUnit:
    """A compressed unit's arrays, each loaded only when the segment writer asks for it."""

    def __init__(self, plan: BuildPlan, unit: Unit, load: Callable[[str, str], np.ndarray]) -> None:
        self._plan, self._unit, self._load = plan, unit, load

    def __getitem__(self, name: str) -> np.ndarray:
        unit, batch = self._unit, batch_file(self._unit.batch)
        if name in (*VECTOR_COLUMNS, "raw"):
            return self._load(unit.compressed_file, name)
        if name in ("offsets", "raw_offsets"):
            rows = unit_lengths(self._plan, unit).tolist()
            return np.cumsum([0, *(pooled_count(each, self._plan.settings.pool) for each in rows)])
        offsets = self._load(batch, STRING_COLUMNS.get(name, name))[unit.first_document :]
        if name in STRING_COLUMNS:
            return self._load(batch, name)[offsets[0] : offsets[unit.documents]]
        return offsets[: unit.documents + 1] - offsets[0]


@lru_cache(maxsize=1)
def _codebook(work: WorkFolder) -> "Codebook":
    from latefleet.codec.codebook import Codebook

    return Codebook(**recorded_group(work, "codebook").map_arrays(work.store))


@lru_cache(maxsize=1)
def _compressor(work: WorkFolder, device: str) -> "Callable[[np.ndarray], Compressed]":
    if device == "cpu":
        return _codebook(work).compress
    from latefleet.codec.torch_codec import TorchCodec

    return TorchCodec(_codebook(work), device).compress
