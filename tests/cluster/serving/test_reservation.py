import numpy as np

from cluster.serving.reservation import replica_memory
from cluster.sizing import private_bytes
from latefleet import Document
from latefleet.index import segment_writer
from latefleet.index.metadata.indexing import index_metadata
from latefleet.index.reader import Index
from latefleet.index.writer import write_index


def written(folder):
    fields = ({"url": f"https://example.org/{n}", "year": 1990 + n % 30} for n in range(200))
    documents = [Document(str(n), "", each) for n, each in enumerate(fields)]
    vectors = np.random.default_rng(0).normal(size=(200, 4, 32)).astype("f4")
    write_index(folder, documents, list(vectors / np.linalg.norm(vectors, axis=2, keepdims=True)))
    return Index.open(folder)


def test_a_metadata_index_that_is_not_stored_is_reserved_even_from_disk(tmp_path, monkeypatch):
    index = written(tmp_path / "unstored")
    arrays = index.manifest.segments[0].group.map_arrays(index.store)
    made = sum(each.nbytes for each in index_metadata(arrays).values())
    assert made <= replica_memory(index, 200, 800, False) - private_bytes(200, 800) <= 4 * made
    monkeypatch.setattr(segment_writer, "FEW_DOCUMENTS", 0)
    assert replica_memory(written(tmp_path / "stored"), 200, 800, False) == private_bytes(200, 800)


def test_every_shard_reserves_the_whole_codebook(tmp_path):
    index = written(tmp_path / "index")
    codebook = sum(file.size for file in index.manifest.codebook.files.values())
    assert replica_memory(index, 0, 0, True) == private_bytes(0, 0) + codebook
