import numpy as np
import pytest

from cluster.sizing import index_size, parse_size
from latefleet import Document, InvalidArgument
from latefleet.index.reader import Index
from latefleet.index.writer import write_index


@pytest.mark.parametrize("nbits", [1, 2, 4])
def test_projected_bytes_are_within_5_percent_of_a_built_index(tmp_path, nbits):
    rng = np.random.default_rng(0)
    words = rng.normal(size=(3000, 128))
    vectors = words[rng.zipf(1.2, (300, 100)) % len(words)] + rng.normal(0, 0.5, (300, 100, 128))
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    documents = [Document(f"doc-{n:04}", "x" * 500) for n in range(300)]
    write_index(tmp_path / "index", documents, list(vectors.astype("f4")), nbits=nbits)
    projected = index_size(300, 100, nbits, 128, 500).bytes
    assert projected == pytest.approx(Index.open(tmp_path / "index").bytes, rel=0.05)


def test_list_entries_are_projected_as_wide_as_a_segments_rows_need():
    narrow, wide = (index_size(n, 250, 2, 128, 0).searched_bytes / n for n in (2**16, 2**16 + 1))
    assert wide - narrow == pytest.approx(2 * 125, abs=1)


def test_sizes_are_read_as_people_write_them():
    sizes = ["16GB", "16 gb", "16G", "16GiB", "16Gi", "1.5TB", "512B"]
    assert list(map(parse_size, sizes)) == [16 * 10**9] * 3 + [2**34] * 2 + [15 * 10**11, 512]
    for wrong in ("", "32", "-1GB", "16 gigs", "5iB"):
        with pytest.raises(InvalidArgument, match="not a size"):
            parse_size(wrong)
