import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator import Searcher
from latefleet import InvalidArgument
from latefleet.api.filters import parse_filter
from latefleet.index.writer import write_index
from tests.support.changing import DIM, built, created, document
from tests.support.fleet import Fleet
from tests.support.shards import tokens

QUERY = tokens(8, DIM, 1000)
NUMBERS = [-1, 0, 1, 1.5, 2**53, 2**53 + 1]
TEXTS = ["", "a", "A", "é", "1", "007", "' OR 1=1 --", '{"gt": 0}']
VALUES = [*NUMBERS, *TEXTS, True, False]
RANGES = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def random_metadata(chance):
    choices = [*VALUES, None, [], ["a", 1], [True, "é", 0], {"c": 1}, [{"c": "a"}, {"c": 0}]]
    return {f: choices[chance.integers(len(choices))] for f in "ab" if chance.random() < 0.8}


@pytest.fixture(scope="module")
def searcher(tmp_path_factory):
    chance, folder = np.random.default_rng(0), tmp_path_factory.mktemp("index")
    documents = [document(n, n, **random_metadata(chance)) for n in range(900)]
    stored = documents[:800]
    write_index(folder, stored, [each.vectors for each in stored], segment_documents=300)
    searcher = Searcher.open(folder, 2)
    searcher.upsert(documents[800:])
    searcher.delete([str(n) for n in range(0, 900, 7)])
    return searcher


@pytest.fixture(scope="module")
def everything(searcher):
    return searcher.search(QUERY, 1000, exhaustive=True).hits


def passes(metadata, condition):
    [(key, test)] = condition.items()
    if key == "not":
        return not passes(metadata, test)
    if key in ("and", "or"):
        return (all if key == "and" else any)(passes(metadata, each) for each in test)
    value = metadata.get(key[0])
    items = value if isinstance(value, list) else [value]
    if key == "a.c":
        value = (items := [each["c"] for each in items if isinstance(each, dict)]) or None
    [(name, operand)] = test.items() if isinstance(test, dict) else [("eq", test)]
    if name == "exists":
        return (value not in (None, "")) == operand

    def holds(compare, wanted):
        if type(wanted) in (int, float):
            alike = [1 if v == "1" else v for v in items if type(v) in (int, float) or v == "1"]
        else:
            alike = [each for each in items if type(each) is type(wanted)]
        return any(compare(each, wanted) for each in alike)

    if name in RANGES and operand in ("1", "007"):  # a bound is the number that it spells
        numbers = [int(v) if v in ("1", "007") else v for v in items if type(v) is not bool]
        return any(RANGES[name](v, int(operand)) for v in numbers if type(v) in (int, float))
    if name in RANGES:
        return holds(RANGES[name], operand)
    wanted = operand if name in ("in", "nin") else [operand]
    return any(holds(operator.eq, each) for each in wanted) != (name in ("ne", "nin"))


def single(keys, values):
    return st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=1)


values = st.sampled_from(VALUES)
conditions = st.recursive(
    single(
        ["a", "b", "a.c"],
        values
        | single(["eq", "ne", "contains"], values)
        | single(["in", "nin"], st.lists(values, max_size=3))
        | single(list(RANGES), st.sampled_from(NUMBERS + TEXTS))
        | single(["exists"], st.booleans()),
    ),
    lambda inner: single(["not"], inner) | single(["and", "or"], st.lists(inner, min_size=1)),
    max_leaves=5,
)


@settings(max_examples=250)
@given(conditions, st.none() | st.lists(st.integers(0, 950).map(str), max_size=60))
def test_a_filter_finds_what_a_plain_reading_of_it_does(searcher, everything, condition, ids):
    passing = [hit for hit in everything if passes(hit.metadata, condition)]
    passing = [hit for hit in passing if ids is None or hit.id in ids]
    assert searcher.search(QUERY, 1000, filter=condition, ids=ids).hits == passing
    hits = searcher.search(QUERY, 10, filter=condition, ids=ids).hits
    assert len(hits) == min(10, len(passing)) and all(hit in passing for hit in hits)
    assert len(passing) > 40 or hits == passing[:10]


def test_conditions_side_by_side_must_all_hold(searcher):
    hits = searcher.search(QUERY, 1000, filter={"a": {"$gt": 1, "lt": 2}, "b": {"exists": False}})
    assert {(h.metadata["a"], h.metadata.get("b")) for h in hits.hits} == {(1.5, None)}
    assert searcher.search(QUERY, filter={}).hits == searcher.search(QUERY).hits


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Fleet(built(tmp_path_factory.mktemp("served"), 200), 3) as fleet:
        fleet.client.upsert([document("rare", 1000, only=True, n=-1)])
        yield fleet.client


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {"n": 1}


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"n": {"between": [1, 2]}}, '"between", but the operators are'),
        ({"n": {}}, "the operators are"),
        ({"n": [1, 2]}, "use in"),
        ({"n": None}, "use exists"),
        ({"n": float("nan")}, "finite"),
        ({"n": {"in": 1}}, "takes a list"),
        ({"n": {"exists": 1}}, "true or false"),
        ({"n": {"gt": 1, "gte": 1}}, "one bound"),
        ({"n": {"gt": 1, "lt": "z"}}, "both numbers or both text"),
        ({"and": []}, "a list of filters"),
        ({"not": {}}, "is an object"),
        ("n = 1", "is an object"),
        ({"\ud800": 1}, "not valid Unicode"),
        ({"n": b"1"}, "holds a bytes"),
        (nested(16), "16 levels"),
        ({"or": [{"n": n} for n in range(1025)]}, "1,024 conditions"),
    ],
)
def test_a_malformed_filter_is_refused(client, condition, message):
    with pytest.raises(InvalidArgument, match=message):
        client.search(QUERY, filter=condition)


def test_a_field_that_no_shard_has_is_a_warning_and_no_error(client):
    for result in (
        client.search(QUERY, filter={"N": {"ne": 1}}),
        client.search_batch([QUERY] * 2, filter={"N": {"ne": 1}})[1],
        client.rerank(QUERY, [f"d{n}" for n in range(10)], filter={"N": {"ne": 1}}),
    ):
        [warning] = result.warnings
        assert len(result.hits) == 10 and '"N"' in warning and '"n"' in warning
    assert '"N"' in client.why(QUERY, "d1", filter={"N": 1}).reason
    assert client.search(QUERY, filter={"only": True, "n": -1}).warnings == []
    [warning] = client.search(QUERY, filter={"only": "yes"}).warnings
    assert "type" in warning


def test_a_filter_on_a_new_index_finds_nothing(tmp_path):
    searcher = Searcher.open(created(tmp_path / "index"))
    for result in (
        searcher.search(QUERY, filter={"n": 1}),
        searcher.rerank(QUERY, ["a"], filter={"n": 1}),
    ):
        assert result.hits == [] and len(result.warnings) == 1


@given(conditions, st.lists(st.integers(0, 950).map(str), max_size=60, unique=True))
def test_a_rerank_keeps_to_its_filter(searcher, everything, condition, ids):
    passing = [hit for hit in everything if hit.id in ids and passes(hit.metadata, condition)]
    result = searcher.rerank(QUERY, ids, filter=condition)
    assert result.hits == passing
    assert set(result.unknown_ids) == set(ids) - {hit.id for hit in passing}
    assert searcher.rerank(QUERY, ids, k=2, filter=condition).hits == passing[:2]


def test_fields_take_the_paths_that_filters_take(tmp_path):
    metadata = {"by": {"name": "A", "age": 3}, "a.b": 1, "tags": [{"k": 1, "v": 2}, {"k": 3}]}
    with Fleet(built(tmp_path, 5)) as fleet:
        fleet.client.upsert([document("deep", **metadata)])
        for path, value, kept in [
            ("by.name", "A", {"by": {"name": "A"}}),
            ("a.b", 1, {"a.b": 1}),
            ("tags.k", 3, {"tags": [{"k": 1}, {"k": 3}]}),
        ]:
            [hit] = fleet.client.search(
                QUERY, filter={path: value}, fields=[f"metadata.{path}"]
            ).hits
            assert (hit.text, hit.metadata) == ("", kept)


def test_json_nested_to_any_depth_is_refused():
    for depth in range(800, 1100):
        with pytest.raises(InvalidArgument):
            parse_filter('{"n": %s}' % ("[" * depth + "]" * depth))


def test_a_field_on_one_shard_alone_is_known_and_an_empty_list_matches_nothing(client):
    assert [hit.id for hit in client.search(QUERY, filter={"only": True}).hits] == ["rare"]
    assert client.search(QUERY, filter={"only": 1}).hits == []
    assert client.search(QUERY, ids=[]).hits == []
    assert len(client.search(QUERY, 30, filter={"n": {"gte": 0, "lt": 35}}).hits) == 30


def test_callers_choose_fields_and_can_normalize(client):
    [whole] = client.search(QUERY, 1, ids=["rare"]).hits
    for fields, text, metadata in [
        ([], "", {}),
        (["text"], whole.text, {}),
        (["id", "metadata"], "", whole.metadata),
        (["metadata.only", "metadata.absent"], "", {"only": True}),
    ]:
        for result in (
            client.search(QUERY, 1, fields=fields, normalize=True),
            client.rerank(QUERY, ["d1", "rare", "rare"], k=1, fields=fields, normalize=True),
        ):
            [hit] = result.hits
            assert (hit.id, hit.text, hit.metadata) == ("rare", text, metadata)
            assert hit.score == pytest.approx(whole.score / len(QUERY))
    with pytest.raises(InvalidArgument, match=r"metadata\.KEY, not 'title'"):
        client.search(QUERY, fields=["title"])
    with pytest.raises(InvalidArgument, match="either ids or texts"):
        client.rerank(QUERY, ["a"], texts=["b"])
