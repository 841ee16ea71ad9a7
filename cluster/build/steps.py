"""The steps that workers run to make segments. Like every step, each is safe to run again."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cluster.build import quality
from cluster.build.plan import (
    BuildPlan,
    blocks,
    forget_loaded,
    group_file,
    recorded_group,
    unit_documents,
)
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.batches import batch_file, vectors_file
from cluster.build.sources.stored import forget_opened
from cluster.build.units import Unit
from latefleet.index.building import keeps_raw
from latefleet.index.manifest import SEGMENTS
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
        # Sampling has checked every vector of a folder, but only some parts of a stream.
        is_unchecked = plan.given is not None and not plan.given.is_stored
        for start, block in blocks(plan, unit, checked=is_unchecked):
            made = compress(block)._asdict() | {"raw": block}
            for name, column in columns.items():
                column[start : start + len(block)] = made[name]
            passages += quality.passages_in(block, unit.first_vector + start, plan.vectors)
        if passages:
            plan.work.save(f"passages/{unit.number:09}.npz", {"passages": passages})
        plan.work.save(unit.compressed_file, columns)
    if plan.encodes:
        plan.work.drop([unit.encoded_file])
        plan.work.store.delete_tree(plan.work.key(unit.partial_folder))


def assemble_segment(plan: BuildPlan, units: Sequence[Unit]) -> None:
    name = segment_name(units[0].segment)
    if not plan.work.has(group_file(name)):
        ncentroids = _codebook(plan.work).ncentroids
        with plan.work.staging() as staging:
            parts = (unit_documents(plan, u) | plan.work.load(u.compressed_file) for u in units)
            # Without text, a segment's vectors count as given anyway.
            kept = keeps_raw(plan.vectors) or plan.keeps_given, plan.has_text, plan.encodes
            staged = stage_segment(staging, name, parts, ncentroids, *kept)
            plan.record_group(name, publish_group(staging, staged.group, plan.work.store, SEGMENTS))
    # The first and last batches may reach into other segments.
    batches = {unit.batch for unit in units} - {units[0].batch, units[-1].batch}
    plan.work.drop(unit.compressed_file for unit in units)
    plan.work.drop([*map(batch_file, batches), *map(vectors_file, batches)])


def measure_quality(plan: BuildPlan) -> None:
    files = sorted(plan.work.files("passages"))
    given = np.concatenate([plan.work.load(file)["passages"] for file in files])
    compressed = _compressor(plan.work, plan.device)(given.reshape(-1, plan.dim))
    stored = _codebook(plan.work).decompress(compressed).reshape(given.shape)
    plan.work.save_json(QUALITY, asdict(quality.measure(given.astype(np.float32), stored)))


def forget() -> None:
    """Frees the model, the codebook and the corpus, in a process that outlives its build."""
    forget_loaded()
    forget_opened()
    _codebook.cache_clear()
    _compressor.cache_clear()


def segment_name(number: int) -> str:
    return f"segment-{number}"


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
