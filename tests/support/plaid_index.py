"""Writes colbert-ai's folder from synthetic vectors, as its 0.2 releases lay it out."""

import json

import numpy as np
import torch

from tests.support.shards import unit


def write_plaid(folder, documents, nbits=2, chunk=7, ncentroids=64, **config):
    """Returns each passage's vectors as colbert-ai restores them."""
    folder.mkdir(parents=True)
    vectors = np.concatenate(documents)
    # Each centroid is a vector, drawn a little towards another.
    picked = np.random.default_rng(0).integers(len(vectors), size=(2, ncentroids))
    halves = unit(vectors[picked[0]] + 0.2 * vectors[picked[1]]).astype(np.float16)
    codes = (vectors @ halves.astype(np.float32).T).argmax(axis=1).astype(np.int32)
    residuals = vectors - halves[codes]
    quantiles = np.quantile(residuals, np.arange(1, 2 ** (nbits + 1)) / 2 ** (nbits + 1))
    cutoffs, weights = quantiles[1::2].astype(np.float32), quantiles[::2].astype(np.float32)
    buckets = np.searchsorted(cutoffs, residuals)
    lowest_bit_first = buckets[:, :, None] >> np.arange(nbits) & 1
    packed = np.packbits(lowest_bit_first.reshape(len(vectors), -1), axis=1)

    torch.save(torch.tensor(halves), folder / "centroids.pt")
    torch.save((torch.tensor(cutoffs), torch.tensor(weights)), folder / "buckets.pt")
    offsets = np.cumsum([0, *map(len, documents)])
    firsts = range(0, len(documents), chunk)
    for number, first in enumerate(firsts):
        bounds = offsets[first : first + chunk + 1]
        for name, array in [("codes", codes), ("residuals", packed)]:
            torch.save(torch.tensor(array[bounds[0] : bounds[-1]]), folder / f"{number}.{name}.pt")
        (folder / f"doclens.{number}.json").write_text(json.dumps(np.diff(bounds).tolist()))
    config = {"dim": vectors.shape[1], "nbits": nbits, "similarity": "cosine"} | config
    (folder / "metadata.json").write_text(json.dumps({"config": config, "num_chunks": len(firsts)}))
    return np.split(unit(halves[codes] + weights[buckets]), offsets[1:-1])
