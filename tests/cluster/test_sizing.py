import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.sizing import parse_size, project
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
    projected = project(300, 100, nbits, 128, 500, 2**30, 1).bytes
    assert projected == pytest.approx(Index.open(tmp_path / "index").bytes, rel=0.05)


@given(st.integers(1, 10**8), st.floats(1, 5000), st.integers(10**10, 10**12))
def test_the_projected_shards_fit_their_memory_and_hold_the_index(documents, tokens, memory):
    plan = project(documents, tokens, 2, 128, 0, memory, 1)
    assert plan.bytes / plan.shards <= plan.shard_memory_bytes <= memory


def test_sizes_are_read_as_people_write_them():
    sizes = ["16GB", "16 gb", "16G", "16GiB", "16Gi", "1.5TB", "512"]
    assert list(map(parse_size, sizes)) == [16 * 10**9] * 3 + [2**34] * 2 + [15 * 10**11, 512]
    for wrong in ("", "-1GB", "16 gigs", "5iB"):
        with pytest.raises(InvalidArgument, match="not a size"):
            parse_size(wrong)
