"""An index written in any format version must read the same in every later release.

format-1.zip and format-2.zip each hold such an index and the vectors it decompressed to. Never
write them again: a new version gets its own, from `python -m tests.latefleet.index.test_format`.
format-1-written.zip is one that release 0.2.0 rebuilt, compacted and wrote to.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from coordinator import Searcher
from latefleet import Document
from latefleet.codec.clustering import train_codebook
from latefleet.index import segment_writer
from latefleet.index.building import IndexSettings, commit_build
from latefleet.index.history import generations
from latefleet.index.leases import staging_folder
from latefleet.index.manifest import FORMAT_VERSION
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment import NO_PASSAGES, pack_documents
from latefleet.index.updates.compaction import compact
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.journal import written_after
from latefleet.index.updates.swap import switch_back
from latefleet.index.verification import verify_index
from latefleet.storage.locations import open_store
from tests.support.changing import contents, document, hasten
from tests.support.stored_indexes import numbered, read_back, unit_vectors

LENGTHS = [9, 0, 14, 5, 20]


def test_an_index_from_an_earlier_release_reads_the_same(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    assert verify_index(tmp_path / "index").damaged == {}
    documents, vectors = read_back(Index.open(tmp_path / "index"))
    assert documents == numbered(len(LENGTHS))
    assert list(map(len, vectors)) == LENGTHS
    np.testing.assert_allclose(np.concatenate(vectors), np.load(tmp_path / "stored.npy"), atol=1e-5)


def test_an_index_that_an_earlier_release_wrote_to_opens_whole_and_takes_writes(
    tmp_path, monkeypatch
):
    shutil.unpack_archive(Path(__file__).with_name("format-1-written.zip"), tmp_path)
    root, versions = tmp_path / "index", {f"d{n}": n for n in range(3, 12)} | {"d1": 50, "new": 51}
    expected = {id_: f"version {n}" for id_, n in versions.items()}
    assert verify_index(root).damaged == {} and contents(root) == expected
    searcher = Searcher.open(root, 2, generation=2)
    hasten(monkeypatch)
    searcher.upsert([document("later", 52)])
    assert searcher.compact().freed_bytes > 0 and generations(root) == [8]
    hits = searcher.search(document("new", 51).vectors, 100).hits
    assert {hit.id: hit.text for hit in hits} == expected | {"later": "version 52"}
    switch_back(Index.open(root), False)
    assert contents(root).keys() == {"d1", "new", "later"} and verify_index(root).damaged == {}


def test_an_index_of_format_2_reads_the_same_and_takes_writes(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    root, expected = tmp_path / "index", {each.id: each for each in numbered(30)}
    expected |= {
        "new": Document("new"),
        "d3": Document("d3", "text 3 é", {"n": 3, "a": [{"b": 1}]}),
    }
    del expected["d4"], expected["d5"]
    assert verify_index(root).damaged == {}
    index = Index.open(root)
    replayed = [each for batch in written_after(index, index, 1) for each in batch.items()]
    assert dict(replayed) == {"d4": 2, "d3": 3, "d5": 5, "new": 6, "d1": 7}
    searcher = Searcher.open(root, 2)
    for _ in range(2):
        found = list(searcher.scan(vectors=True))
        assert found == [expected[id_] for id_ in sorted(expected)]
        vectors = np.concatenate([each.vectors for each in found])
        np.testing.assert_allclose(vectors, np.load(tmp_path / "stored.npy"), atol=1e-5)
        assert searcher.count({"n": {"gte": 20}}) == 5 and searcher.count({"a.b": 1}) == 1
        [hit] = searcher.search(found[0].vectors[40:], 1, ndocs=2).hits
        assert (hit.id, hit.passage.text) == ("d0", "0 é")
        searcher.compact()


def write_fixture(root):
    """It has a catalog, deletions, both logs, a journal, passages and derived arrays."""
    documents, vectors = numbered(30), unit_vectors([60] * 30, dim=10)
    codebook = train_codebook(np.concatenate(vectors), 40, 2, 0, 1)
    passages = [np.array([[40, 0, 4], [20, 5, 8]]), *[NO_PASSAGES] * 29]
    arrays = pack_documents(documents, map(len, vectors), passages)
    rows = Rows(arrays | codebook.compress(np.concatenate(vectors))._asdict(), codebook)
    with staging_folder(store := open_store(root), 0) as staging:
        writer = segment_writer.SegmentWriter(store, staging, codebook, is_build=True)
        batch = segment_writer.DocumentBatch.of(rows, 0, rows.count)
        segments = list(writer.write_segments([batch], False, segment_writer.SegmentCutter()))
        commit_build(store, 0, IndexSettings(), 10, writer.write_codebook(), segments)
    editor = Editor(Index.open(root))
    editor.delete(["d4"])
    editor.update([{"id": "d3", "metadata": {"a": [{"b": 1}]}}])
    compact(editor.index, thorough=False)
    editor.delete(["d5"])
    editor.upsert([{"id": "new", "vectors": vectors[1][:3]}])
    editor.upsert([documents[1]])


if __name__ == "__main__":
    segment_writer.FEW_DOCUMENTS = 0
    with tempfile.TemporaryDirectory() as folder:
        write_fixture(root := Path(folder, "index"))
        stored = [each.vectors for each in Searcher.open(root).scan(vectors=True)]
        np.save(Path(folder, "stored.npy"), np.concatenate(stored))
        shutil.make_archive(
            str(Path(__file__).with_name(f"format-{FORMAT_VERSION}")), "zip", folder
        )
