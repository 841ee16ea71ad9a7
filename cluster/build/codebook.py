"""The steps that workers run to train a codebook. No process ever holds the whole sample.

The k-means has two levels. The sample is drawn in chunks, a subset of it is clustered into groups,
and each chunk is sorted by group. Then each task reads a range of groups from all the chunks, and
clusters every group into its centroids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cluster.build.plan import BuildPlan, group_file
from cluster.build.units import Unit, vectors_in
from cluster.build.vectors.blocks import blocks
from latefleet.codec.sampling import sample_size, spread_sample
from latefleet.index.segment_writer import SegmentWriter

if TYPE_CHECKING:
    from latefleet.codec.clustering import CodebookTrainer

FOLDER = "training"
CENTRES = f"{FOLDER}/centres.npz"
SAMPLES_PER_TASK = 2**14
_PICKS = f"{FOLDER}/picks"


@dataclass(frozen=True, slots=True)
class SampleChunk:
    """The part of the sample that is drawn from some consecutive sampled units."""

    number: int
    units: Sequence[Unit]
    start: int  # the vectors in earlier chunks' units
    population: int  # the vectors in all chunks' units


def chunk_file(number: int, kind: str) -> str:
    return f"{FOLDER}/{number}.{kind}"


def draw_chunk(plan: BuildPlan, chunk: SampleChunk) -> None:
    """Saves a chunk of the sample, and checks every vector of its units on the way."""
    stop = chunk.start + vectors_in(chunk.units)
    size, first = sample_size(plan.vectors), chunk.start
    rows = spread_sample(chunk.population, size, plan.settings.seed, first, stop)
    sample = np.empty((len(rows), plan.dim), np.float16)
    for unit in chunk.units:
        for block in blocks(plan, [unit], [unit.number] if plan.encodes else [], checked=True):
            picked = slice(*np.searchsorted(rows, [first, first + len(block)]))
            sample[picked] = block[rows[picked] - first]
            first += len(block)
    plan.work.save_rows(chunk_file(chunk.number, "sample"), sample)


def centres_file(moves: int, rounds: int) -> str:
    return CENTRES if moves == rounds else f"{FOLDER}/centres-{moves}.npz"


def find_groups(plan: BuildPlan, chunks: int, threads: int) -> None:
    """Finds the group centres. For a large corpus, rounds of the next two steps refine them."""
    training, first = _training(plan), 0
    picks = training.picks()
    vectors = np.empty((len(picks), plan.dim), np.float16)
    for number in range(chunks):
        sample = plan.work.rows(chunk_file(number, "sample"))[:]
        picked = slice(*np.searchsorted(picks, [first, first + len(sample)]))
        vectors[picked] = sample[picks[picked] - first]
        first += len(sample)
    if training.rounds:
        plan.work.save_rows(_PICKS, vectors)
    centres = training.first_centres(vectors, threads)
    plan.work.save(centres_file(0, training.rounds), {"centres": centres})


def label_picks(plan: BuildPlan, moves: int, first: int) -> None:
    """The assignment step of k-means, for a slice of the vectors that train the centres."""
    training = _training(plan)
    centres = plan.work.load(centres_file(moves, training.rounds))["centres"]
    labels = training.labels(plan.work.rows(_PICKS)[first : first + SAMPLES_PER_TASK], centres, 1)
    plan.work.save(chunk_file(first, f"labels-{moves}"), {"labels": labels})


def move_centres(plan: BuildPlan, moves: int) -> None:
    """The update step of k-means. `moves` counts the rounds already done."""
    training, picked = _training(plan), np.asarray(plan.work.rows(_PICKS)[:])
    centres = plan.work.load(centres_file(moves, training.rounds))["centres"]
    files = (chunk_file(at, f"labels-{moves}") for at in range(0, len(picked), SAMPLES_PER_TASK))
    labels = np.concatenate([plan.work.load(file)["labels"] for file in files])
    moved = training.moved(centres, picked, labels)
    plan.work.save(centres_file(moves + 1, training.rounds), {"centres": moved})


def sort_chunk(plan: BuildPlan, number: int) -> None:
    if not plan.work.has(chunk_file(number, "bounds")):
        training, sample = _training(plan), plan.work.rows(chunk_file(number, "sample"))[:]
        labels = training.labels(sample, plan.work.load(CENTRES)["centres"], 1)
        order, bounds = training.by_group(labels)
        plan.work.save_rows(chunk_file(number, "sorted"), sample[order])
        plan.work.save(chunk_file(number, "bounds"), {"bounds": bounds})
    plan.work.drop([chunk_file(number, "sample")])


def split_groups(plan: BuildPlan, number: int, chunks: int) -> None:
    training = _training(plan)
    first, last = (at * training.groups // chunks for at in (number, number + 1))
    parts = []
    for chunk in range(chunks):
        bounds = plan.work.load(chunk_file(chunk, "bounds"))["bounds"][first : last + 1]
        rows = np.asarray(plan.work.rows(chunk_file(chunk, "sorted"))[bounds[0] : bounds[-1]])
        parts.append((rows, bounds - bounds[0]))

    def members(group: int) -> np.ndarray:
        return np.concatenate([rows[bounds[group] : bounds[group + 1]] for rows, bounds in parts])

    centroids, counts = training.split(members, last - first, 1)
    plan.work.save(chunk_file(number, "centroids"), {"centroids": centroids, "counts": counts})


def join_codebook(plan: BuildPlan, chunks: int) -> None:
    if not plan.work.has(group_file("codebook")):
        parts = [plan.work.load(chunk_file(number, "centroids")) for number in range(chunks)]
        names = "centroids", "counts"
        joined = (np.concatenate([each[name] for each in parts]) for name in names)
        codebook = _training(plan).codebook(plan.work.load(CENTRES)["centres"], *joined)
        with plan.work.staging() as staging:
            writer = SegmentWriter(plan.work.store, staging, codebook, is_build=True)
            plan.record_group("codebook", writer.write_codebook())


def _training(plan: BuildPlan) -> "CodebookTrainer":
    return trainer(plan.vectors, plan.dim, plan.settings.nbits, plan.settings.seed, plan.device)


@lru_cache(maxsize=1)
def trainer(vectors: int, dim: int, nbits: int, seed: int, device: str) -> "CodebookTrainer":
    """Cached, since making its rotation sets all of BLAS's threads spinning."""
    from latefleet.codec.clustering import CodebookTrainer

    return CodebookTrainer((sample_size(vectors), dim), vectors, nbits, seed, device)
