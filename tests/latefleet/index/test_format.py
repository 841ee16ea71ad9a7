"""An index written in format version 1 must read the same in every later release.

format-1.zip holds such an index and the vectors it decompressed to. Never write it again: a new
format version gets an archive of its own, from `python -m tests.latefleet.index.test_format`.
format-1-written.zip is one that release 0.2.0 rebuilt, compacted and wrote to.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from coordinator import Searcher
from latefleet.index.history import generations
from latefleet.index.manifest import FORMAT_VERSION
from latefleet.index.reader import Index
from latefleet.index.updates.swap import switch_back
from latefleet.index.verification import verify_index
from latefleet.index.writer import write_index
from tests.support.changing import contents, document, hasten
from tests.support.stored_indexes import numbered, read_back, unit_vectors

LENGTHS = [9, 0, 14, 5, 20]


@pytest.mark.parametrize("version", [1])
def test_an_index_from_an_earlier_release_reads_the_same(tmp_path, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "index")
        write_index(root, numbered(len(LENGTHS)), unit_vectors(LENGTHS, dim=10))
        np.save(Path(folder, "stored.npy"), np.concatenate(read_back(Index.open(root))[1]))
        shutil.make_archive(
            str(Path(__file__).with_name(f"format-{FORMAT_VERSION}")), "zip", folder
        )
