"""Small synthetic corpora, and ways to see what an index holds."""

import numpy as np

from latefleet.api.results import Document
from latefleet.codec.codebook import Compressed


def unit_vectors(lengths, dim=16, seed=0, dtype=np.float16):
    """One array a document, clustered so that compression keeps them apart."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((40, dim))[rng.integers(0, 40, sum(lengths))]
    rows += 0.2 * rng.standard_normal(rows.shape)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return np.split(rows.astype(dtype), np.cumsum(lengths)[:-1])


def numbered(count):
    return [Document(f"d{n}", f"text {n} é", {"n": n} if n % 2 else {}) for n in range(count)]


def write_vectors_folder(folder, vectors, ids=None):
    folder.mkdir(exist_ok=True)
    np.save(folder / "vectors.npy", np.concatenate(vectors))
    np.save(folder / "lengths.npy", [len(each) for each in vectors])
    if ids is not None:
        (folder / "ids.txt").write_text("".join(f"{each}\n" for each in ids))
    return folder


def files_of(root):
    """Every file's bytes, by its path within `root`."""
    found = sorted(path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in found}


def read_back(index):
    """Every document, and the decompressed vectors of each."""
    documents, vectors = [], []
    for record in index.manifest.segments:
        segment = index.segment(record.name)
        ids = segment.ids(0, segment.documents)
        documents += [Document(each, *segment.content(at)) for at, each in enumerate(ids)]
        stored = Compressed(segment.codes, segment.weights, segment.residuals)
        vectors += np.split(index.codebook.decompress(stored), segment.offsets[1:-1])
    return documents, vectors


def assert_close(stored, given, cosine=0.9):
    assert [len(each) for each in stored] == [len(each) for each in given]
    assert np.sum(np.concatenate(stored) * np.concatenate(given), axis=1).min() >= cosine
