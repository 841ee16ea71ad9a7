import numpy as np
import pytest
import torch

from coordinator import Searcher
from tests.support.changing import DIM, built
from tests.support.shards import tokens


@pytest.fixture(scope="module")
def searcher(tmp_path_factory):
    return Searcher.open(built(tmp_path_factory.mktemp("index"), 20))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_model_s_tensors_are_upserted_and_searched_as_they_are(searcher, dtype):
    tensor = torch.tensor(tokens(8, DIM, 999), requires_grad=True).to(dtype)
    searcher.upsert([{"id": "whole", "vectors": tensor}, {"id": "rows", "vectors": list(tensor)}])
    expected = searcher.search(np.array(tensor.tolist(), np.float32), 2).hits
    assert [hit.id for hit in expected] == ["rows", "whole"]
    assert searcher.search(tensor, 2).hits == expected
    assert [each.hits for each in searcher.search_batch(tensor[None], 2)] == [expected]
