from hypothesis import given
from hypothesis import strategies as st

from latefleet.index.derived.id_order import IdOrder
from latefleet.index.segment import pack_strings

IDS = st.text("ab\0é\uffff\U00010000", max_size=4)


def order_of(ids):
    content, offsets = pack_strings([id_.encode() for id_ in ids])
    return IdOrder({"ids": content, "id_offsets": offsets})


@given(st.lists(IDS, max_size=70))
def test_ids_are_ordered_as_python_orders_them(ids):
    assert order_of(ids).positions.tolist() == sorted(range(len(ids)), key=ids.__getitem__)


@given(st.lists(IDS, max_size=70, unique=True), st.lists(IDS))
def test_an_id_is_found_at_its_position_and_others_are_not(ids, others):
    wanted = [*ids, *others, "\ud800"]
    expected = [ids.index(id_) if id_ in ids else -1 for id_ in wanted]
    assert order_of(ids).find(wanted).tolist() == expected
