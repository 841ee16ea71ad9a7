import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latefleet.codec.pooling import pool_vectors
from latefleet.codec.torch_pooling import pool_passages
from tests.support.stored_indexes import unit_vectors


def pooled(passages, factor):
    lengths = np.array(list(map(len, passages)))
    return pool_passages(torch.tensor(np.concatenate(passages)), lengths, factor).numpy()


@settings(max_examples=25)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=6), st.integers(2, 9))
def test_passages_pooled_together_give_the_cpus_vectors(lengths, factor):
    passages = unit_vectors(lengths, dtype=np.float32)
    expected = np.concatenate([pool_vectors(each, factor) for each in passages])
    np.testing.assert_allclose(pooled(passages, factor), expected, atol=1e-5)


def test_a_passage_longer_than_a_window_is_pooled_as_on_the_cpu():
    passages = unit_vectors([1100, 5], dtype=np.float32)
    expected = np.concatenate([pool_vectors(each, 2) for each in passages])
    np.testing.assert_allclose(pooled(passages, 2), expected, atol=1e-3)


@pytest.mark.parametrize(("rows", "count"), [([[1, 0]] * 40, 20), ([[1, 0], [-1, 0]], 1)])
def test_equal_or_opposite_vectors_pool_to_unit_vectors(rows, count):
    assert pooled([np.array(rows, np.float32)], 2).tolist() == [[1, 0]] * count
