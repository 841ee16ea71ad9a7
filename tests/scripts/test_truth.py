import numpy as np
import pytest
import torch

from latefleet.corpus.vectors import VectorsFolder
from scripts.bench import synthetic
from scripts.bench.engines import fingerprints
from scripts.bench.engines.centroids import save_centroids
from scripts.bench.truth import exhaustive_top


def unit(random, *shape):
    vectors = random.standard_normal(shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("vectors"), np.random.default_rng(0)
    lengths = np.concatenate([[1, 2, 1], random.integers(1, 600, 150)])
    np.save(folder / "vectors.npy", unit(random, lengths.sum(), 64).astype(np.float16))
    np.save(folder / "lengths.npy", lengths)
    return VectorsFolder.open(folder)


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("depth", [10, 1000])
def test_the_truth_is_float32_maxsim(corpus, depth):
    queries = unit(np.random.default_rng(1), 35, 4, 64)
    products = corpus.vectors.astype(np.float32) @ queries.reshape(-1, 64).T
    expected = np.maximum.reduceat(products, corpus.offsets[:-1]).reshape(-1, 35, 4).sum(2).T
    positions, scores = exhaustive_top(corpus, queries, depth)
    np.testing.assert_allclose(scores, -np.sort(-expected)[:, :depth], atol=1e-5)
    np.testing.assert_allclose(scores, np.take_along_axis(expected, positions, 1), atol=1e-5)


def test_a_synthetic_corpus_is_seeded_long_tailed_and_near_its_source(corpus, tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        synthetic.generate(corpus, tmp_path / name, 80_000, seed)
    first, again, other = (VectorsFolder.open(tmp_path / name) for name in "abc")
    assert np.array_equal(first.vectors, again.vectors)
    assert not np.array_equal(first.vectors[:100], other.vectors[:100])
    lengths = np.diff(first.offsets)
    assert lengths.mean() == pytest.approx(780, abs=2)
    assert lengths.max() > 4 * np.median(lengths)
    sample = first.vectors[::400].astype(np.float32)
    np.testing.assert_allclose(np.linalg.norm(sample, axis=1), 1, atol=1e-3)
    nearest = (sample @ corpus.vectors.astype(np.float32).T).max(axis=1)
    assert nearest.mean() == pytest.approx(0.9, abs=0.01)


def test_the_peers_are_given_each_vectors_nearest_centroid(tmp_path):
    vectors = unit(np.random.default_rng(0), 2000, 64).astype(np.float16)
    np.save(tmp_path / "vectors.npy", vectors)
    np.save(tmp_path / "lengths.npy", [20] * 100)
    save_centroids(tmp_path, tmp_path / "ready.npz")
    ready = np.load(tmp_path / "ready.npz")
    codes = ready["codes"][np.searchsorted(ready["fingerprints"], fingerprints(vectors))]
    scores = vectors @ ready["centroids"].T
    assert scores.shape == (2000, 512)
    assert scores[np.arange(2000), codes] == pytest.approx(scores.max(axis=1), abs=0.02)
