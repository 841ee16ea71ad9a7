"""Indexes past the sizes at which narrow integers wrap. They need 12 GB of disk, and minutes."""

import shutil

import numpy as np
import pytest

from cluster.build.driver import build_index
from coordinator import Searcher
from latefleet.codec import sampling
from latefleet.index.reader import Index
from tests.support.builds import build

pytestmark = pytest.mark.ci


def write_corpus(folder, documents, length, dim, topics=0):
    """A document's vectors lie around a direction of its own, which is near its topic's, if any."""
    folder.mkdir()
    random = np.random.default_rng(0)
    shape = documents * length, dim
    vectors = np.lib.format.open_memmap(folder / "vectors.npy", "w+", np.float16, shape)
    spread = random.standard_normal((length, dim), np.float32)
    centres = 2 * np.random.default_rng(1).standard_normal((topics, dim), np.float32)
    for document in range(documents):
        rows = 0.5 * spread + random.standard_normal(dim, np.float32)
        if topics:
            rows += centres[document % topics]
        rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
        vectors[document * length :][:length] = rows
    np.save(folder / "lengths.npy", [length] * documents)
    return vectors.reshape(documents, length, dim)


def assert_found(searcher, vectors, document):
    query = vectors[document, -16:].astype(np.float32)
    for exhaustive in (False, True):
        [hit] = searcher.search(query, k=1, exhaustive=exhaustive).hits
        assert hit.id == str(document), f"{exhaustive=}"
        assert hit.score == pytest.approx(len(query), rel=0.1)


@pytest.fixture(autouse=True)
def cleared(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def test_offsets_past_2_to_the_31_bytes_are_built_and_searched(tmp_path, root, monkeypatch):
    # Few centroids are quick to train, and are enough for documents that share a few topics.
    monkeypatch.setattr(sampling, "MAX_CENTROIDS", 2048)
    vectors = write_corpus(tmp_path / "vectors", 8_500, 1000, 512, topics=256)
    build([tmp_path / "vectors"], root, nbits=4)
    index = Index.open(root)
    segment = index.segment(index.manifest.segments[0].name)
    first_past = int(np.searchsorted(segment.offsets * segment.residuals.shape[1], 2**31))
    assert first_past < segment.documents - 1
    for document in (0, first_past - 1, first_past, segment.documents - 1):
        assert_found(Searcher.open(root), vectors, document)


def test_centroid_ids_above_65535_are_built_and_searched(tmp_path, root):
    vectors = write_corpus(tmp_path / "vectors", 100_000, 240, 32)
    assert build_index([tmp_path / "vectors"], root).segments == 1
    index = Index.open(root)
    codes = index.segment(index.manifest.segments[0].name).codes.reshape(-1, 240)
    documents = np.flatnonzero(codes.min(1) > 65_535)
    assert len(documents) > 100
    for document in documents[:: len(documents) // 4]:
        assert_found(Searcher.open(root), vectors, document)
