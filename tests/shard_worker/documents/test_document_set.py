"""A value filters as whoever saved it would expect, and a filter says what it could not match."""

import operator
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import check_filter, filter_warnings, none_of, within
from latefleet.api.metadata import select_paths, values_at
from latefleet.api.results import Document
from latefleet.api.writes import check_document
from latefleet.corpus.documents import read_documents
from latefleet.index.derived import bitsets
from latefleet.index.segment import Segment, pack_documents
from shard_worker.documents.document_map import DocumentMap, SegmentSlice
from shard_worker.documents.document_set import filtered


def held(metadata):
    """In two parts, and unchecked, as an older index may be."""
    documents = [Document(f"{n:04}", "", each) for n, each in enumerate(metadata)]
    none = dict.fromkeys(("codes", "weights", "residuals", "cell_offsets", "cell_documents"), ())
    segment = Segment("a", none | pack_documents(documents, [0] * len(documents)))
    half = len(documents) // 2
    return DocumentMap.of(
        None, [SegmentSlice(segment, 0, half), SegmentSlice(segment, half, len(documents))]
    )


def passing(metadata, condition):
    return bitsets.members(filtered(held(metadata), check_filter(condition)).numbers).tolist()


def passes(value, test):
    return bool(passing([{"f": value}], {"f": test}))


SIX = "2025-03-01T06:00:00Z"


@pytest.mark.parametrize(
    ("value", "test", "expected"),
    [
        ("2025-03-01T06:00:00+00:00", {"gte": SIX}, True),
        ("2025-03-01T09:30:00+05:00", {"gte": SIX}, False),
        ("2025-03-01 07:00:00", {"gt": SIX}, True),
        ("2025-03-01 6:00", SIX, True),
        ("2025-03-01T11+05:00", SIX, True),
        ("2025-03-01T09:30:00+05:00", {"gte": "2025-03-01T06"}, False),
        ("2025/03/01 06:00:00.000 UTC", SIX, True),
        ("2025-03-01 01:00:00-05", {"in": ["x", SIX]}, True),
        ("2025-03-01T11:30:00+0530", {"ne": SIX}, False),
        ("2025-03-01T06:00:00.000000001Z", {"gt": SIX}, True),
        ("2025-03-01T23:59:59.9Z", {"lte": "2025-03-01"}, True),
        ("2025-03-01T23:59:59.9Z", {"gt": "2025-03-01"}, False),
        ("2025-03-01T12:00:00Z", "2025-03-01", True),
        ("2025-03-02T00:00:00Z", "2025-03-01", False),
        ("2025-03-01T00:00:00Z", {"lt": "2025-03-01"}, False),
        ("2025-03-01", {"gte": "2025-03-01T00:00:00Z"}, True),
        ("2025-03-01", {"gte": SIX}, False),
        ("2025-03-01", date(2025, 3, 1), True),
        (SIX, datetime(2025, 3, 1, 6, tzinfo=UTC), True),
        (SIX, {"gte": "2025-03", "lt": "2026"}, True),
        ("2025-03-01 07:00:00", {"gte": SIX, "lt": "2026"}, True),
        ("2025-04", {"gte": "2025-03-01"}, True),
        ("2024", {"lt": "2025-03-01"}, True),
        ("2025", "2025-01-01", False),
        ("unknown", {"gte": SIX}, False),
        ("", {"lt": SIX}, False),
        ("2025-02-30", "2025-02-30", True),
        ("99", {"gt": "500"}, False),
        ("1000", {"gt": "500"}, True),
        (1000, {"gt": "500", "lte": "1000"}, True),
        ("999", {"gt": "1000"}, False),
        ("2025-03-15", {"gte": "2025-3-1"}, True),
        ("2025-3-15", {"lt": "2025-10-01"}, True),
        ("2024-02-29T23:59:59Z", {"lte": "2024-02"}, True),
        ("2024-03-01", {"lte": "2024-02"}, False),
        ("2025-03-15", {"gt": "2025-03"}, False),
        ("2025-12-31", {"gte": "2025", "lte": "2025"}, True),
        ("2026-01-01", {"lte": "2025"}, False),
        ("2025-03-15", {"gte": "2025-03-01", "lt": "z"}, True),
        ("007", {"gte": "005", "lt": "100"}, True),
        ("02134", {"lt": "10000"}, True),
        ("120", {"gte": "007"}, True),
        ("b", {"gte": "1", "lt": "c"}, True),
        ("TRUE", True, True),
        ("False", {"ne": False}, False),
        ("TRUE", "true", False),
        ("1", True, False),
        (".5", {"lt": 1}, True),
        ("+5.", 5, True),
        ("1E-300", {"gt": 0}, True),
        ("12 ", 12, True),
        ("1.50", Decimal("1.5"), True),
        ("9007199254740993", 9007199254740992, False),
        ("007", 7, False),
        ("007", "7", False),
        ("1.0", "1", False),
        ("12e345", {"gt": 0}, False),
        ("1,234", {"gt": 0}, False),
        (".", {"lt": 1}, False),
        ("", {"exists": True}, False),
        ("", "", True),
        (0, {"exists": True}, True),
    ],
)
def test_text_is_compared_as_what_it_spells(value, test, expected):
    assert passes(value, test) == expected


def test_a_stored_nan_matches_nothing_and_disturbs_no_other_value():
    years = [{"year": year} for year in (2020, float("nan"), 1990)]
    assert passing(years, {"year": 1990}) == passing(years, {"year": {"lt": 2000}}) == [2]


STEP = timedelta(hours=7, microseconds=250)
zones = st.integers(-14 * 60, 14 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
moments = st.builds(
    lambda steps, zone: (datetime(1970, 1, 1, tzinfo=UTC) + steps * STEP).astimezone(zone),
    st.integers(-4, 4),
    zones,
)


@given(st.lists(moments, min_size=1), moments, st.sampled_from("T "))
def test_timestamps_compare_as_python_compares_them(stored, wanted, separator):
    metadata = [{"at": each.isoformat(separator)} for each in stored]
    for name in ("eq", "ne", "gt", "gte", "lt", "lte"):
        compare = getattr(operator, name.replace("te", "e"))
        expected = [n for n, each in enumerate(stored) if compare(each, wanted)]
        assert passing(metadata, {"at": {name: wanted.isoformat()}}) == expected


@pytest.mark.parametrize(
    ("value", "kind", "condition"),
    [
        (datetime(2025, 3, 1, 6, tzinfo=UTC), pa.timestamp("ms", "Asia/Kolkata"), {"f": SIX}),
        (datetime(2025, 3, 1, 6), pa.timestamp("ns"), {"f": SIX}),
        (date(2025, 3, 1), pa.date32(), {"f": {"gte": "2025-03-01T00:00:00Z"}}),
        (Decimal(2**70 + 1), pa.decimal128(38, 0), {"f": 2**70 + 1}),
        (Decimal("19.99"), pa.decimal128(9, 2), {"f": 19.99}),
        (0.1, pa.float32(), {"f": {"lte": 0.1}}),
        ([{"x": 0.1}], pa.list_(pa.struct([("x", pa.float32())])), {"f.x": 0.1}),
        ([("size", 0.1)], pa.map_(pa.string(), pa.float32()), {"f.size": 0.1}),
        ('{"size": 3}', pa.json_(), {"f.size": 3}),
    ],
)
def test_a_parquet_value_is_found_as_it_was_saved(tmp_path, value, kind, condition):
    table = pa.table({"id": [1, 2], "text": ["x", "y"], "f": pa.array([value, None], kind)})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert passing([row.document.metadata for row in read_documents([path])], condition) == [0]


@pytest.mark.parametrize(
    ("value", "test"),
    [
        (np.float32(0.1), 0.1),
        (np.float32([0.1, 0.2]), 0.2),
        (np.datetime64("2025-03-01T06:00", "ns"), SIX),
        (datetime(2025, 3, 1, 6), SIX),
        (Decimal("19.99"), 19.99),
    ],
)
def test_an_upserted_value_is_found_as_it_was_given(value, test):
    stored = check_document(Document("a", "", {"f": value})).metadata["f"]
    assert passes(stored, test)


def warnings(document_map, condition):
    document_set = filtered(document_map, filter_ := check_filter(condition)).listed(())
    return filter_warnings(filter_, document_set.field_types, document_set.known_fields)


def test_a_field_that_no_live_document_has_is_a_warning_that_lists_others():
    document_map = held([{"archived": True}, {"Author": {"name": "Ann"}, "year": 2020}])
    condition = {"archived": {"ne": True}}
    assert warnings(document_map, condition) == []
    [warning] = warnings(document_map.without(document_map.find(["0000"])), condition)
    assert '"archived", but no document' in warning
    assert warning.endswith('Fields include "Author.name", "year"')
    assert 'include "year", ' in warnings(document_map, {"Yaer": 1})[0]
    assert warnings(document_map.without(document_map.find(["0000", "0001"])), condition)[
        0
    ].endswith("has that field")


def test_a_type_that_no_live_document_has_is_a_warning():
    document_map = held([{"n": 1, "at": "01/02/2024", "on": "TRUE"}, {"n": "one", "at": None}])
    assert warnings(document_map, {"n": "two", "on": False, "at": {"exists": True}}) == []
    [warning] = warnings(document_map, {"at": {"gte": "2024-01-01"}})
    assert "type timestamp, but its stored values are of type null or text" in warning
    [warning] = warnings(
        document_map.without(document_map.find(["0001"])), {"not": {"n": {"in": ["1", 2]}}}
    )
    assert "type text, but its stored values are of type number" in warning


@pytest.mark.parametrize("price", ["1,234", "1,234.5", "12,5", "1.234,5", "1\xa0234"])
def test_numbers_that_depend_on_the_locale_are_a_warning(price):
    document_map = held([{"price": "12"}, {"price": "007"}, {"price": "n/a"}, {"price": price}])
    [warning] = warnings(document_map, {"price": {"gt": 1}})
    assert "save them as 1234" in warning
    assert warnings(document_map.without(document_map.find(["0003"])), {"price": {"gt": 1}}) == []


@pytest.mark.parametrize(
    ("fine", "doubtful", "test", "message"),
    [
        (["pear"], "99", {"gt": "$500"}, "code points"),
        (["pear"], "2024-12-01", {"gte": "March 2025"}, "code points"),
        (["2025-03-15", "2025", ""], "03/20/2025", {"gte": "2025-03-01"}, "other text"),
        (["2025-03-15"], "20250320", {"gte": "2025-03"}, "other text"),
        (["2025-03-15", "99", "007"], "n/a", {"gte": "2025"}, "other text"),
    ],
)
def test_a_range_that_meets_values_of_another_kind_is_a_warning(fine, doubtful, test, message):
    document_map = held([{"f": value} for value in (doubtful, *fine)])
    [warning] = warnings(document_map, {"f": test})
    assert message in warning
    assert warnings(document_map.without(document_map.find(["0000"])), {"f": test}) == []


def test_a_bound_with_its_year_last_is_refused():
    with pytest.raises(InvalidArgument, match="write it as 2025-03-01"):
        check_filter({"f": {"gte": "03/01/2025"}})


def test_contains_on_a_field_without_lists_is_a_warning():
    document_map = held(
        [{"note": "top secret", "tags": ["a"], "by": [{"name": "a"}, {"name": "b"}]}]
    )
    [warning] = warnings(document_map, {"not": {"note": {"contains": "secret"}}})
    assert "holds no lists" in warning
    assert warnings(document_map, {"tags": {"contains": "a"}, "by.name": {"contains": "a"}}) == []


def test_elem_match_asks_one_item_to_meet_every_condition():
    red, large = {"colour": "red", "size": 1}, {"colour": "blue", "size": "9"}
    metadata = [{"v": [red, large]}, {"v": [red, large | {"colour": "red"}]}, {"v": []}, {"v": red}]
    assert passing(metadata, {"v.colour": "red", "v.size": {"gt": 5}}) == [0, 1]
    assert passing(metadata, {"v": {"elem_match": {"colour": "red", "size": {"gt": 5}}}}) == [1]
    assert passing(metadata, {"v": {"elem_match": {"size": {"ne": 9}}}}) == [0, 1, 3]
    [warning] = warnings(held(metadata), {"v": {"elem_match": {"color": "red"}}})
    assert '"v.color", but no document' in warning
    assert "no objects" in warnings(held(metadata), {"v.size": {"elem_match": {"a": 1}}})[0]


@pytest.mark.parametrize("operand", [{"gt": 1, "lt": 5}, {}, [{"a": 1}], 1])
def test_elem_match_takes_a_filter_on_fields(operand):
    with pytest.raises(InvalidArgument, match="a filter on an item's fields"):
        check_filter({"v": {"elem_match": operand}})


def test_none_of_compares_values_as_they_are_stored():
    values = [5, 5.0, "5", True, "true", 1, "2025-03-01", "2025-03-01T00:00:00Z", None]
    scope = within(None, none_of("f", [5, True, "2025-03-01"]))
    found = filtered(held([{"f": value} for value in values]), scope)
    assert bitsets.members(found.numbers).tolist() == [2, 4, 5, 7, 8]


def test_warnings_show_nothing_outside_a_scope():
    document_map = held([{"tenant": "a", "n": 1}, {"tenant": "b", "n": "x", "secret": 1}])
    filter_ = within(check_filter({"secret": 1, "n": "x"}), check_filter({"tenant": "a"}))
    found = filtered(document_map, filter_)
    assert found.field_types == {"secret": set(), "n": {"number"}}
    assert found.known_fields == ("tenant", "n")


def test_warnings_and_known_fields_are_bounded():
    document_map = held([{f"f{n}-{m}": 1 for m in range(30)} for n in range(500)])
    condition = {f"absent{n}": 1 for n in range(100)}
    assert len(filtered(document_map, check_filter(condition)).known_fields) == 100
    assert len(warnings(document_map, condition)) == 8


keys = st.sampled_from(["a", "b", "a.b"])
trees = st.recursive(
    st.integers(), lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6
)


@given(st.dictionaries(keys, trees), st.sets(st.lists(keys, min_size=1, max_size=3).map(".".join)))
def test_selecting_paths_keeps_what_a_filter_would_see(metadata, paths):
    selected = select_paths(metadata, paths)
    for path in paths:
        assert list(values_at(selected, path)) == list(values_at(metadata, path))


def test_selecting_paths_keeps_nothing_else():
    metadata = {"a": [{"b": 1, "c": 2}, {"c": 3}, 4], "a.b": None, "d": {"e": 5}}
    assert select_paths(metadata, ["a.b", "d.f"]) == {"a": [{"b": 1}], "a.b": None}
