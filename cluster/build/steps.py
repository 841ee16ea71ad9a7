"""The steps that workers run to make segments. Like every step, each is safe to run again."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import groupby
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from cluster.build import quality
from cluster.build.codebook import trainer
from cluster.build.plan import BuildPlan, group_file, loaded, recorded_group, unit_documents
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.batches import batch_file, tokens_file, vectors_file
from cluster.build.sources.stored import forget_opened
from cluster.build.units import Unit, as_one, vectors_in
from cluster.build.vectors.blocks import blocks
from cluster.build.vectors.device import forget_device
from latefleet.index.building import keeps_raw
from latefleet.index.manifest import SEGMENTS
from latefleet.index.segment import DocumentArrays
from latefleet.index.segment_writer import stage_segment
from latefleet.storage.groups import publish_group

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook

QUALITY = "quality.json"
Run = Sequence[Unit]  # consecutive units of one segment, which one task compresses
_PART_VECTORS = 2**17
_opening = Lock()


def compressed_file(run: Run) -> str:
    return f"compressed/{run[0].segment}/{run[0].number}-{len(run)}.npz"


def compressed_runs(work: WorkFolder) -> dict[int, int]:
    """The length of each run that is finished, by the number of its first unit."""
    files = (file for file in sorted(work.files("compressed")) if file.endswith(".npz"))
    names = (file.rpartition("/")[2].removesuffix(".npz").split("-") for file in files)
    return {int(first): int(length) for first, length in names}


def compress_units(plan: BuildPlan, run: Run, saved: Container[int]) -> None:
    """`saved` has the numbers of the units that the sample encoded."""
    if not plan.work.has(compressed_file(run)):
        device, codebook, count = plan.open_device(), _codebook(plan.work), vectors_in(run)
        compress, columns = device.compressor(codebook), codebook.allocate(count)._asdict()
        if keeps_raw(plan.vectors):
            columns["raw"] = np.empty((count, plan.dim), np.float16)
        passages, start = [], 0
        # Sampling has checked every vector of a folder, but only some parts of a stream.
        is_unchecked = plan.given is not None and not plan.given.is_stored
        for block in blocks(plan, run, saved, checked=is_unchecked):
            made = compress(block)._asdict()
            for name, column in columns.items():
                column[start : start + len(block)] = (
                    made[name] if name in made else device.to_host(block)
                )
            rows = quality.passage_rows(run[0].first_vector + start, len(block), plan.vectors)
            passages += list(device.to_host(block[rows]).astype(np.float16))
            start += len(block)
        if passages:
            plan.work.save(f"passages/{run[0].number:09}.npz", {"passages": passages})
        plan.work.save(compressed_file(run), columns)
    plan.work.drop(unit.encoded_file for unit in run if unit.number in saved)
    if plan.encodes and len(run) == 1:
        plan.work.store.delete_tree(plan.work.key(run[0].partial_folder))


def assemble_segment(plan: BuildPlan, runs: Sequence[Run]) -> None:
    name = segment_name(runs[0][0].segment)
    if not plan.work.has(group_file(name)):
        ncentroids = _codebook(plan.work).ncentroids
        with plan.work.staging() as staging:
            parts = _segment_parts(plan, runs)
            # Without text, a segment's vectors count as given anyway.
            kept = keeps_raw(plan.vectors) or plan.keeps_given, plan.has_text, plan.encodes
            staged = stage_segment(staging, name, parts, ncentroids, *kept)
            plan.record_group(name, publish_group(staging, staged.group, plan.work.store, SEGMENTS))
    # The first and last batches may reach into other segments.
    batches = {unit.batch for run in runs for unit in run} - {runs[0][0].batch, runs[-1][-1].batch}
    plan.work.drop(map(compressed_file, runs))
    plan.work.drop(
        file(each) for each in batches for file in (batch_file, tokens_file, vectors_file)
    )


def measure_quality(plan: BuildPlan) -> None:
    files, codebook = sorted(plan.work.files("passages")), _codebook(plan.work)
    given = np.concatenate([plan.work.load(file)["passages"] for file in files])
    compressed = plan.open_device().compressor(codebook)(given.reshape(-1, plan.dim))
    stored = codebook.decompress(compressed).reshape(given.shape)
    plan.work.save_json(QUALITY, asdict(quality.measure(given.astype(np.float32), stored)))


def forget() -> None:
    """Frees the model, the codebook and the corpus, in a process that outlives its build."""
    forget_device()
    forget_opened()
    for cache in (loaded, trainer, _read_codebook):
        cache.cache_clear()


def segment_name(number: int) -> str:
    return f"segment-{number}"


def _segment_parts(plan: BuildPlan, runs: Sequence[Run]) -> Iterator[DocumentArrays]:
    """Joins a batch's neighbouring units, since each part costs a write to every column."""
    each = (pair for run in runs for pair in _unit_columns(plan, run))
    for _, pairs in groupby(each, lambda p: (p[0].batch, p[0].first_vector // _PART_VECTORS)):
        units, columns = zip(*pairs, strict=True)
        joined = {name: np.concatenate([own[name] for own in columns]) for name in columns[0]}
        yield unit_documents(plan, as_one(units)) | joined


def _unit_columns(plan: BuildPlan, run: Run) -> Iterator[tuple[Unit, DocumentArrays]]:
    columns = plan.work.load(compressed_file(run))
    for unit in run:
        start = unit.first_vector - run[0].first_vector
        yield unit, {name: column[start : start + unit.vectors] for name, column in columns.items()}


def _codebook(work: WorkFolder) -> "Codebook":
    with _opening:  # so that threads share one, and what is derived from it
        return _read_codebook(work)


@lru_cache(maxsize=1)
def _read_codebook(work: WorkFolder) -> "Codebook":
    from latefleet.codec.codebook import Codebook

    return Codebook(**recorded_group(work, "codebook").map_arrays(work.store))
