"""The plan that every step of a build receives, and how a worker loads a unit's documents.

The codec and the encoder are imported inside the steps. That keeps the driver's memory small, and a
build from vectors never loads the encoder.
"""

from dataclasses import asdict, dataclass, replace
from functools import lru_cache

import numpy as np

from cluster.build.resume.record import GROUPS
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.batches import batch_file, lengths_file, pooled_lengths, vectors_file
from cluster.build.scan.corpus import GivenVectors
from cluster.build.units import Unit
from cluster.build.vectors.device import Device, open_device
from latefleet.index.building import IndexSettings, keeps_raw
from latefleet.index.segment import RAGGED
from latefleet.storage.groups import ZarrGroup

GPU_THREADS = 3  # tasks at once, so that a GPU computes while one loads and another saves
GPU_TASK_ROWS = 2**19  # a quarter of a second of encoding, and enough for passes of like length


@dataclass(frozen=True, slots=True)
class BuildPlan:
    work: WorkFolder
    settings: IndexSettings
    dim: int
    vectors: int
    given: GivenVectors | None  # None if the batches hold the text or the vectors
    encodes: bool
    keeps_given: bool  # whether the batches' vectors stay uncompressed too, as an upsert's do
    has_text: bool
    device: str  # cpu for the CPU kernels; any other is a device of torch
    encoder_threads: int

    @property
    def on_cpu(self) -> "BuildPlan":
        """For the steps that a GPU would not speed up."""
        return replace(self, device="cpu")

    @property
    def task_rows(self) -> int:
        """A task takes one unit, or as many as have this many rows in all."""
        return 0 if self.device == "cpu" else GPU_TASK_ROWS

    def open_device(self) -> Device:
        return open_device(self.device, self.encoder_threads)

    def record_group(self, name: str, group: ZarrGroup) -> None:
        """Notes that a codebook or segment has been written into the index."""
        self.work.save_json(group_file(name), asdict(group))


def group_file(name: str) -> str:
    return f"{GROUPS}/{name}.json"


def recorded_group(work: WorkFolder, name: str) -> ZarrGroup:
    return ZarrGroup.from_json(work.load_json(group_file(name)))


def unit_documents(plan: BuildPlan, unit: Unit) -> dict[str, np.ndarray]:
    """A unit's columns apart from its vectors. Offsets need not start at 0."""
    counted = loaded(plan.work, lengths_file(unit.batch))
    batch = counted | loaded(plan.work, batch_file(unit.batch))
    start, stop = unit.bounds
    columns = {}
    for offsets in RAGGED.keys() & batch.keys():
        bounds = columns[offsets] = batch[offsets][start : stop + 1]
        columns |= {name: batch[name][bounds[0] : bounds[-1]] for name in RAGGED[offsets]}
    vectors = pooled_lengths(counted, plan.settings.pool)[start:stop]
    ends = np.cumulative_sum(vectors, dtype=np.int64, include_initial=True)
    columns |= {"offsets": ends, "raw_offsets": ends, "given": batch["given"][start:stop]}
    if plan.keeps_given and not keeps_raw(plan.vectors):
        columns["raw_offsets"], columns["raw"] = given_rows(plan, unit)
    return columns


def given_rows(plan: BuildPlan, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """The vectors that came in a unit's rows, after their offsets."""
    offsets = loaded(plan.work, batch_file(unit.batch))["given_offsets"]
    bounds = offsets[unit.first_document :][: unit.documents + 1]
    if bounds[0] == bounds[-1]:
        return bounds, np.empty((0, plan.dim), np.float16)
    return bounds, np.array(plan.work.rows(vectors_file(unit.batch))[bounds[0] : bounds[-1]])


@lru_cache(maxsize=8)
def loaded(work: WorkFolder, file: str) -> dict[str, np.ndarray]:
    """Cached, because neighbouring units come from the same batch."""
    return work.load(file)
