import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latefleet.index.segment import pack_strings
from shard_worker.documents.document_map import string_order


@given(st.lists(st.text("ab\0é\uffff\U00010000", max_size=4), max_size=70))
def test_ids_are_ordered_as_python_orders_them(ids):
    content, offsets = pack_strings([id_.encode() for id_ in ids])
    order = string_order(np.array(content), offsets).tolist()
    assert order == sorted(range(len(ids)), key=ids.__getitem__)
