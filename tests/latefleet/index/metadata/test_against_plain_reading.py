"""The index finds what reading each document would, however it is cut into runs and blocks."""

import json
import operator
from functools import reduce
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latefleet.api.filters import check_filter, none_of, parse_scoped, within
from latefleet.api.metadata import values_at
from latefleet.index.metadata import indexing, merging
from latefleet.index.metadata.indexing import index_metadata
from latefleet.index.metadata.matching import MetadataIndex
from latefleet.index.metadata.terms import number_key
from latefleet.index.segment import pack_strings

LONG = "x" * 255
NUMBERS = [-(2**60) - 1, -2, 0, 1, 1.5, 2**60, 2**60 + 1]
TEXTS = ["", "a", "a\0", "é", LONG, *(LONG + end for end in ("a", "aa", "ab", "ac", "é", "ê"))]
VALUES = [*NUMBERS, *TEXTS, True, False]
KEYS = ["a", "b", "a.b", "k" * 100]
RANGES = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
COUNT = 400


def columns_of(metadata):
    stored = [json.dumps(each).encode() if each else b"" for each in metadata]
    return dict(zip(("metadata", "metadata_offsets"), pack_strings(stored), strict=True))


def random_value(chance, depth):
    if depth and (shape := chance.random()) < 0.6:
        if shape < 0.3:
            return [random_value(chance, depth - 1) for _ in range(chance.integers(4))]
        return {key: random_value(chance, depth - 1) for key in KEYS if chance.random() < 0.5}
    return [*VALUES, None][chance.integers(len(VALUES) + 1)]


@pytest.fixture(scope="module")
def corpus():
    chance = np.random.default_rng(0)
    metadata = [
        {key: random_value(chance, 3) for key in KEYS if chance.random() < 0.7}
        | {"n": int(chance.integers(-3, 4))}
        for _ in range(COUNT)
    ]
    metadata[7] = {}
    columns = columns_of(metadata)
    with (
        patch.object(indexing, "_RUN_DOCUMENTS", 37),
        patch.multiple(merging, _MIN_BLOCK_POSTINGS=1, _TERMS_AT_ONCE=100, _BYTES_AT_ONCE=999),
    ):
        stored = index_metadata(columns)
    assert len(stored["metadata_blocks"]) > 100
    return metadata, (MetadataIndex(columns), MetadataIndex(columns | stored))


def objects_in(value):
    if isinstance(value, list):
        return [each for item in value for each in objects_in(item)]
    return [value] if isinstance(value, dict) else []


def kind(value):
    return float if type(value) is int else type(value)


def passes(metadata, condition):
    [(key, test)] = condition.items()
    if key == "not":
        return not passes(metadata, test)
    if key in ("and", "or"):
        return (all if key == "and" else any)(passes(metadata, each) for each in test)
    values, [(name, operand)] = list(values_at(metadata, key)), test.items()
    if name == "exists":
        return any(value not in (None, "") for value in values) == operand
    if name == "elem_match":
        return any(passes(item, operand) for item in objects_in(values))
    items = [item for value in values for item in (value if type(value) is list else [value])]
    wanted, compare = ([operand], RANGES[name]) if name in RANGES else (operand, operator.eq)
    found = any(kind(a) is kind(b) and compare(a, b) for a in items for b in wanted)
    return found != (name == "nin")


def single(keys, values):
    return st.builds(lambda key, value: {key: value}, keys, values)


paths = st.sampled_from([*KEYS, "n", "a.a", "b.a.b", f"a.{KEYS[-1]}", f"{KEYS[-1]}.b"])
conditions = st.recursive(
    single(
        paths,
        single(st.sampled_from(["in", "nin"]), st.lists(st.sampled_from(VALUES), max_size=4))
        | single(st.sampled_from(list(RANGES)), st.sampled_from(NUMBERS + TEXTS))
        | single(st.just("exists"), st.booleans()),
    ),
    lambda inner: (
        single(st.just("not"), inner)
        | single(st.sampled_from(["and", "or"]), st.lists(inner, min_size=2, max_size=3))
        | single(st.sampled_from(KEYS), single(st.just("elem_match"), inner))
    ),
    max_leaves=4,
)
places = st.integers(0, COUNT)


def bitset(mask):
    return np.packbits(np.pad(mask, (0, -len(mask) % 64)), bitorder="little").view(np.uint64)


@settings(max_examples=300)
@given(conditions, st.just((0, COUNT)) | st.tuples(places, places).map(sorted), places)
def test_a_filter_marks_the_documents_that_pass_and_no_other_bit(corpus, condition, span, offset):
    (metadata, indexes), (start, stop) = corpus, span
    passing = [passes(each, condition) for each in metadata[start:stop]]
    expected = bitset(np.array([False] * offset + passing, bool))
    for index in indexes:
        index.mark(check_filter(condition), start, stop, bits := np.zeros_like(expected), offset)
        assert bits.tolist() == expected.tolist()


@given(conditions, conditions, st.lists(st.sampled_from(VALUES), max_size=3))
def test_a_filter_within_scopes_needs_all_of_them_and_survives_the_wire(corpus, own, scope, seen):
    metadata, (index, _) = corpus
    joined = within(within(check_filter(own), check_filter(scope)), none_of("a", seen))
    whole = {"and": [own, scope, {"a": {"nin": seen}}]}
    expected = [n for n, each in enumerate(metadata) if passes(each, whole)]
    assert parse_scoped(joined.json) == joined and joined.fields == check_filter(own).fields
    assert index.positions(joined, 0, COUNT).tolist() == expected


@pytest.mark.parametrize("probed", [1, 2**15])
@given(paths, st.sets(st.integers(0, COUNT - 1), max_size=5), st.integers(0, 70), places)
def test_types_are_those_of_the_live_documents(corpus, probed, path, live, start, offset):
    metadata, indexes = corpus
    values = [value for n in live if n >= start for value in values_at(metadata[n], path)]
    items = [item for value in values for item in (value if type(value) is list else [value])]
    names = {str: "text", float: "number", bool: "boolean", type(None): "null"}
    bits = bitset(np.isin(np.arange(offset + COUNT - start) - offset + start, list(live)))
    for index in indexes:
        with patch("latefleet.index.metadata.matching._PROBED_POSTINGS", probed):
            found = index.types(path, start, COUNT, bits, offset)
        assert found & set(names.values()) == {names.get(kind(item)) for item in items} - {None}


@pytest.mark.parametrize(
    ("metadata", "most"),
    [
        ({"body": "word " * 10**5}, 0.01),
        ({"k" * 10**5: {str(n): n for n in range(1000)}}, 1),
        (reduce(lambda inner, _: {"level": [inner], "n": 1}, range(16), {}), 15),
        ({f"key{n}": n for n in range(5000)}, 3),
        ({"zeros": [0] * 10**5}, 0.01),
    ],
)
def test_no_shape_of_metadata_makes_the_index_blow_up(metadata, most):
    columns = columns_of([metadata])
    stored = sum(array.nbytes for array in index_metadata(columns).values())
    assert stored < most * columns["metadata"].nbytes


@given(st.lists(st.integers(-(2**1100), 2**1100) | st.integers() | st.floats(allow_nan=False)))
def test_keys_of_numbers_compare_as_the_numbers_do(numbers):
    numbers += [int(n) + more for n in numbers if abs(n) < 2**1200 for more in (0, 1)]
    numbers.sort()
    for low, high in pairwise(numbers):
        assert (
            number_key(low) < number_key(high)
            if low < high
            else number_key(low) == number_key(high)
        )
