"""An index written in format version 1 must read the same in every later release.

format-1.zip holds such an index and the vectors it decompressed to. Never write it again: a new
format version gets an archive of its own, from `python -m tests.latefleet.index.test_format`.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from latefleet.index.manifest import FORMAT_VERSION
from latefleet.index.reader import Index
from latefleet.index.verification import verify_index
from latefleet.index.writer import write_index
from tests.stored_indexes import numbered, read_back, unit_vectors

LENGTHS = [9, 0, 14, 5, 20]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_index_from_an_earlier_release_reads_the_same(tmp_path, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
    assert verify_index(tmp_path / "index").damaged == {}
    documents, vectors = read_back(Index.open(tmp_path / "index"))
    assert documents == numbered(len(LENGTHS))
    assert list(map(len, vectors)) == LENGTHS
    np.testing.assert_allclose(np.concatenate(vectors), np.load(tmp_path / "stored.npy"), atol=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "index")
        write_index(root, numbered(len(LENGTHS)), unit_vectors(LENGTHS, dim=10))
        np.save(Path(folder, "stored.npy"), np.concatenate(read_back(Index.open(root))[1]))
        shutil.make_archive(
            str(Path(__file__).with_name(f"format-{FORMAT_VERSION}")), "zip", folder
        )
