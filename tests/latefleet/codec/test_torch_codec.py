"""The GPU's k-means and compression, on CPU tensors, against the CPU's."""

import numpy as np
import pytest

from latefleet.codec import torch_codec
from latefleet.codec.clustering import train_codebook
from latefleet.codec.torch_clustering import TorchClustering
from latefleet.codec.torch_codec import TorchCodec
from tests.support.shards import codebook_for, tokens


def cosines(codebook, stored, vectors):
    return (codebook.decompress(stored) * vectors).sum(axis=1)


@pytest.mark.parametrize("dim", [21, 128])
@pytest.mark.parametrize("nbits", [1, 2, 4])
def test_compression_gives_the_cpus_bytes_but_for_rounding(dim, nbits, monkeypatch):
    monkeypatch.setattr(torch_codec, "_BATCH", 200)
    monkeypatch.setattr(torch_codec, "_SCORES", 2**16)
    codebook, vectors = codebook_for(dim, nbits), tokens(500, dim, 7).astype(np.float16)
    found, expected = TorchCodec(codebook, "cpu").compress(vectors), codebook.compress(vectors)
    same = found.codes == expected.codes
    assert same.mean() > 0.9  # the CPU breaks near ties in 8 bits
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours[same] == theirs[same]).mean() > 0.995
    closeness = [cosines(codebook, stored, vectors).mean() for stored in (found, expected)]
    assert closeness[0] == pytest.approx(closeness[1], abs=0.001)


def test_the_codebook_is_as_good_as_the_cpus():
    theirs, vectors = codebook_for(128, 2), tokens(1000, 128, 7)
    ours = train_codebook(tokens(4000, 128, 0), 4000, 2, 0, 2, "cpu:0")
    assert ours.ncentroids == pytest.approx(theirs.ncentroids, rel=0.05)
    closeness = [cosines(each, each.compress(vectors), vectors).mean() for each in (ours, theirs)]
    assert closeness[0] > closeness[1] - 0.001


def test_kmeans_moves_idle_centroids_to_the_points_left_out():
    points = np.eye(4, 8, dtype=np.float32).repeat([97, 1, 1, 1], axis=0)
    clustering = TorchClustering(np.eye(8, dtype=np.float32), "cpu")
    few, centroids = clustering.kmeans([-points[-2:], points], [1, 4], 0, 1)
    assert few == pytest.approx(-points[-2:].sum(0, keepdims=True) / 2**0.5)
    assert (points @ centroids.T).max(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(
    "sample", [np.eye(1, 8), np.eye(1, 8).repeat(500, 0), np.eye(8), [[1], [-1]] * 9]
)
def test_degenerate_samples_still_reconstruct(sample):
    sample = np.array(sample, np.float32)
    codebook = train_codebook(sample, len(sample), 4, 0, 1, "cpu:0")
    codec = TorchCodec(codebook, "cpu")
    assert cosines(codebook, codec.compress(sample), sample) == pytest.approx(1, abs=0.02)
    assert len(codec.compress(sample[:0]).codes) == 0
