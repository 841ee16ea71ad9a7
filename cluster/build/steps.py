"""What build workers do. Each step is a plain function that can safely be run again.

The codec and the encoder are imported inside the steps: the driver, which only names these
functions, stays small, and a build from vectors never loads the encoder.
"""

import errno
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cluster.build.units import Unit
from cluster.build.workfolder import Kind, WorkFolder
from latefleet.encoder.spec import EncoderSpec
from latefleet.errors import InvalidArgument
from latefleet.index.groups import read_staged
from latefleet.index.sampling import spread_sample
from latefleet.index.segment import VECTOR_COLUMNS, Strings, stage_segment
from latefleet.index.writer import IndexSettings, stage_codebook

if TYPE_CHECKING:
    from latefleet.encoder.encoder import Encoder
    from latefleet.index.codec import Codebook, Compressed
    from latefleet.index.training import Clustering

BLOCK_BYTES = 2**21


@dataclass(frozen=True, slots=True)
class Job:
    work: WorkFolder
    settings: IndexSettings
    dim: int
    vectors: int
    folders: tuple[Path, ...]  # none for a corpus of text
    device: str  # cpu for the CPU kernels; any other is a device of torch


@dataclass(frozen=True, slots=True)
class Draw:
    """A unit's place among the `population` vectors from which `size` are sampled."""

    population: int
    size: int
    start: int


def count_sample(job: Job) -> int:
    from latefleet.index.training import sample_size

    return sample_size(job.vectors)


def sample_unit(job: Job, unit: Unit, draw: Draw) -> None:
    """Check all of a unit's vectors and save its part of the sample. Encoded text is kept."""
    from latefleet.index.codec import check_unit_vectors

    if not job.folders and not job.work.has(unit, "encoded"):
        job.work.save(unit, "encoded", {"vectors": _encode(job, unit)})
    stop = draw.start + unit.vectors
    rows = spread_sample(draw.population, draw.size, job.settings.seed, draw.start, stop)
    rows -= draw.start
    sample = np.empty((len(rows), job.dim), np.float16)
    for start, block in _blocks(job, unit):
        try:
            check_unit_vectors(block, unit.first_row + start)
        except InvalidArgument as error:
            source = job.folders[unit.folder] / "vectors.npy" if job.folders else "the model"
            raise InvalidArgument(f"{source}: {error}") from None
        picked = slice(*np.searchsorted(rows, [start, start + len(block)]))
        sample[picked] = block[rows[picked] - start]
    job.work.save(unit, "sample", {"vectors": sample})


def train(job: Job, sampled: Sequence[Unit], threads: int) -> None:
    from latefleet.index.training import train_codebook

    # The sample is mapped from a nameless file, so that it may be larger than memory.
    with tempfile.TemporaryFile(dir=job.work.path) as file:
        for unit in sampled:
            file.write(job.work.load(unit, "sample", "vectors").reshape(-1).data)
        file.flush()
        sample = np.memmap(file, np.float16, "r").reshape(-1, job.dim)
        nbits, seed = job.settings.nbits, job.settings.seed
        codebook = train_codebook(
            sample, job.vectors, nbits, seed, threads, _clustering(job.device)
        )
    job.work.record("codebook", stage_codebook(job.work.path, _unique("codebook"), codebook))


def compress_unit(job: Job, unit: Unit) -> None:
    compress = _compressor(job.work, job.device)
    if job.work.has(unit, "compressed"):
        return
    empty = compress(np.empty((0, job.dim), np.float16))
    columns = {
        name: np.empty((unit.vectors, *column.shape[1:]), column.dtype)
        for name, column in empty._asdict().items()
    }
    for start, block in _blocks(job, unit):
        for name, column in compress(block)._asdict().items():
            columns[name][start : start + len(block)] = column
    job.work.save(unit, "compressed", columns)


def assemble_segment(job: Job, units: Sequence[Unit]) -> None:
    name = segment_name(units[0].segment)
    parts = [_SavedUnit(job.work, unit) for unit in units]
    segment = stage_segment(job.work.path, _unique(name), parts, _codebook(job.work).ncentroids)
    job.work.record(name, segment.group)


def segment_name(number: int) -> str:
    return f"segment-{number}"


@dataclass(frozen=True, slots=True)
class _SavedUnit:
    """Reads a unit's arrays one at a time, when they are asked for."""

    work: WorkFolder
    unit: Unit

    def __getitem__(self, name: str) -> np.ndarray:
        kind: Kind = "compressed" if name in VECTOR_COLUMNS else "documents"
        return self.work.load(self.unit, kind, name)


def _blocks(job: Job, unit: Unit) -> Iterator[tuple[int, np.ndarray]]:
    """A unit's vectors in blocks, each with its first row within the unit."""
    if not job.folders:
        is_kept = job.work.has(unit, "encoded")
        yield 0, job.work.load(unit, "encoded", "vectors") if is_kept else _encode(job, unit)
        return
    step = max(1, BLOCK_BYTES // (2 * job.dim))
    for start in range(0, unit.vectors, step):
        # A mapping for each block, so that its pages leave this process when it is done.
        mapped = np.lib.format.open_memmap(job.folders[unit.folder] / "vectors.npy", "r")
        rows = np.asarray(mapped)[unit.first_row : unit.first_row + unit.vectors]
        yield start, np.ascontiguousarray(rows[start : start + step])


def _encode(job: Job, unit: Unit) -> np.ndarray:
    assert job.settings.encoder is not None
    saved = _SavedUnit(job.work, unit)
    texts = Strings(saved, "text").between(0, unit.documents)
    encoder = _encoder(EncoderSpec.from_json(job.settings.encoder), job.device)
    encoded = encoder.encode_documents(texts, job.settings.truncate)
    assert list(map(len, encoded)) == np.diff(saved["offsets"]).tolist(), "miscounted vectors"
    # Half precision whether kept or not, so that a document's codes do not depend on which.
    return np.concatenate(encoded, dtype=np.float16)


@lru_cache(maxsize=1)
def _encoder(spec: EncoderSpec, device: str) -> "Encoder":
    from latefleet.encoder.encoder import Encoder

    return Encoder(spec, device=device, threads=1)


@lru_cache(maxsize=1)
def _codebook(work: WorkFolder) -> "Codebook":
    from latefleet.index.codec import Codebook

    group = work.staged("codebook")
    if group is None:
        raise FileNotFoundError(errno.ENOENT, "no trained codebook is visible", str(work.path))
    return Codebook(**read_staged(work.path, group))


def _clustering(device: str) -> "Clustering | None":
    if device == "cpu":
        return None
    from latefleet.index.torch_clustering import TorchClustering

    return TorchClustering(device)


@lru_cache(maxsize=1)
def _compressor(work: WorkFolder, device: str) -> "Callable[[np.ndarray], Compressed]":
    if device == "cpu":
        return _codebook(work).compress
    from latefleet.index.torch_codec import TorchCodec

    return TorchCodec(_codebook(work), device).compress


def _unique(name: str) -> str:
    """A step that is run again stages its group afresh, beside what the last try left."""
    return f"{name}-{uuid.uuid4().hex}"
