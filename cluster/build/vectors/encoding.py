"""Encodes and pools the text of some units, all at once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cluster.build.plan import BuildPlan, given_rows, loaded
from cluster.build.scan.batches import lengths_file, tokens_file
from cluster.build.scan.tokens import Windows
from cluster.build.units import Unit
from cluster.build.vectors.device import Vectors
from latefleet.storage.mapping import in_parallel


def keep_encoded(plan: BuildPlan, units: Sequence[Unit]) -> None:
    """All are encoded if any is missing, since on a GPU a vector's last bits depend on its pass."""
    if all(plan.work.has(unit.encoded_file) for unit in units):
        return
    device = plan.open_device()
    # Sampled units are saved as float16. The rest are rounded too, so all get the same codes.
    vectors = device.to_host(device.join(encode_units(plan, units)))
    parts = np.split(vectors, np.cumsum([unit.vectors for unit in units[:-1]], dtype=np.int64))
    files = [
        (unit.encoded_file, {"vectors": part}) for unit, part in zip(units, parts, strict=True)
    ]
    in_parallel(lambda file: plan.work.save(*file), files)


def encode_units(plan: BuildPlan, units: Sequence[Unit]) -> list[Vectors]:
    """Each one's pooled vectors: those that its rows gave, and those of the other rows' text."""
    if not (plan.encodes and units):
        return [given_rows(plan, unit)[1] for unit in units]
    encoded, start, each = _encode_texts(plan, units), 0, []
    for unit in units:
        bounds, given = given_rows(plan, unit) if plan.keeps_given else (np.empty(0), np.empty(0))
        own = encoded[start : (start := start + unit.vectors - len(given))]
        each.append(_merged(plan, unit, np.diff(bounds) > 0, given, own) if len(given) else own)
    assert start == len(encoded), "miscounted vectors"
    return each


def _encode_texts(plan: BuildPlan, units: Sequence[Unit]) -> Vectors:
    model = plan.settings.encoder
    assert model is not None
    windows = Windows.joined(
        Windows.of_documents(loaded(plan.work, tokens_file(unit.batch)), *unit.bounds)
        for unit in units
    )
    if not len(windows.ids):
        return np.empty((0, plan.dim), np.float32)
    device = plan.open_device()
    cuts = np.flatnonzero(np.diff(windows.offsets[1:] // device.save_every_tokens)) + 1
    if len(units) > 1 or not len(cuts):
        vectors = device.encode(model, windows)
    else:
        parts = []
        for start, stop in pairwise([0, *cuts, len(windows.lengths)]):
            if not plan.work.has(file := f"{units[0].partial_folder}/{start}-{stop}.npz"):
                part = device.encode(model, windows.between(start, stop))
                plan.work.save(file, {"vectors": device.to_host(part)})
            parts.append(plan.work.load(file)["vectors"])
        vectors = np.concatenate(parts)
    pool = plan.settings.pool
    return device.pool(vectors, windows.passage_vectors(), pool) if pool > 1 else vectors


def _merged(
    plan: BuildPlan, unit: Unit, is_given: np.ndarray, given: np.ndarray, encoded: Vectors
) -> np.ndarray:
    """Puts both kinds of vectors in the order of their documents."""
    lengths = loaded(plan.work, lengths_file(unit.batch))["vectors"][slice(*unit.bounds)]
    rows, vectors = is_given.repeat(lengths), np.empty((unit.vectors, plan.dim), np.float16)
    vectors[rows], vectors[~rows] = given, plan.open_device().to_host(encoded)
    return vectors
