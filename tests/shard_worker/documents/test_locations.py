import numpy as np
import pytest

from tests.support.shards import corpus


@pytest.mark.parametrize("last", ["z", "with\0a NUL"])
def test_ids_are_read_in_the_order_of_the_rows_across_segments(last):
    documents = corpus([1, 2, 0, 1], 32)
    documents.ids = ["a", "\u00e9t\u00e9", "\U0001f600", last]
    document_map, rows = documents.document_map(cuts=[1, 3]), [3, 1, 2, 1, 0]
    assert document_map.ids(np.array(rows)) == [documents.ids[row] for row in rows]
    assert document_map.ids(np.zeros(0, np.int64)) == []
