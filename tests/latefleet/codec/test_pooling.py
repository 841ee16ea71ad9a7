import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.codec.pooling import WINDOW, pool_members, pool_vectors, pooled_count
from tests.support.shards import tokens


@given(
    n=st.integers(0, 70) | st.integers(WINDOW - 2, 2 * WINDOW + 9),
    factor=st.sampled_from([1, 2, 3, 7, 900, 5000]),
    dtype=st.sampled_from([np.float16, np.float32]),
)
def test_each_row_is_the_unit_mean_of_its_members(n, factor, dtype):
    vectors = tokens(n, 20, n).astype(dtype)
    pooled, members = pool_vectors(vectors, factor), pool_members(vectors, factor)
    assert pooled.dtype == dtype and pooled.shape == (pooled_count(n, factor), 20)
    assert list(dict.fromkeys(members)) == list(range(len(pooled)))
    sums = np.zeros(pooled.shape)
    np.add.at(sums, members, vectors)
    assert np.allclose(pooled, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=2e-3)


def test_each_merge_spares_the_first_two_and_adds_the_least_variance():
    vectors = tokens(40, 16, 1)
    vectors[:2] = vectors[2]
    clusters = [[row] for row in range(40)]

    def added(pair):
        a, b = (vectors[clusters[at]] for at in pair)
        return len(a) * len(b) / (len(a) + len(b)) * np.square(a.mean(0) - b.mean(0)).sum()

    while len(clusters) > 10:
        kept, gone = min(((a, b) for b in range(len(clusters)) for a in range(2, b)), key=added)
        clusters[kept] += clusters.pop(gone)
    members = pool_members(vectors, 4)
    assert [np.flatnonzero(members == row).tolist() for row in range(10)] == [
        *map(sorted, clusters)
    ]


@pytest.mark.parametrize("vectors", [[[1, 0]] * 9, [[1, 0], [-1, 0]]])
def test_equal_and_opposite_vectors_pool_to_unit_vectors(vectors):
    pooled = pool_vectors(np.array(vectors, np.float32), 2)
    assert pooled.tolist() == [[1, 0]] * pooled_count(len(vectors), 2)


def test_vectors_that_are_not_numbers_are_refused():
    with pytest.raises(InvalidArgument, match="NaN"):
        pool_vectors(np.full((8, 4), np.nan, np.float32), 2)


def test_counting_needs_no_numba():
    code = "import sys, latefleet.codec.pooling; assert not {'numba', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
