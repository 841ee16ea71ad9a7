"""The JSON API, against what gRPC answers."""

import json
import math
import tracemalloc
from dataclasses import asdict
from functools import partial
from urllib.parse import urlencode

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.web.bodies import MAX_BODY_BYTES
from coordinator.web.json_mapping import dump, write_message
from latefleet import wire
from latefleet.v1 import retrieval_pb2
from tests.support.web import call

QUERY = "river water & café"


@pytest.fixture(scope="module")
def http(served):
    return partial(call, served.url)


@pytest.fixture(scope="module")
def described(http):
    return http("/openapi.json").json


def test_a_search_gives_what_grpc_gives_in_the_shape_of_the_python_result(served, http):
    reply = http("/v1/search", {"query": QUERY, "k": 100, "explain": True}, x_request_id="mine")
    expected = asdict(served.client.search(QUERY, 100, explain=True))
    assert reply.json["hits"] == expected["hits"]
    assert reply.json.keys() == expected.keys()
    assert list(reply.json["trace"]["stages"]) == list(expected["trace"]["stages"])
    assert reply.json["request_id"] == reply.headers["x-request-id"] == "mine"


def test_vectors_filters_and_allow_lists_are_plain_json(served, http):
    def found(**given):
        return [hit["id"] for hit in http("/v1/search", {"vectors": vectors, **given}).json["hits"]]

    [vectors] = http("/v1/encode", {"queries": [QUERY]}).json["vectors"]
    assert found(ndocs=None, k=10.0) == [hit.id for hit in served.client.search(QUERY).hits]
    assert found(filter={"largest": 2**63 - 1}) == found(ids=["7"]) == ["7"]
    assert found(filter={"largest": 2**63 - 2}) == found(ids=[]) == []


def test_every_route_answers_as_its_description_says(http, described):
    search = {"query": QUERY, "explain": True}
    examples = {
        "/v1/search": search,
        "/v1/search_batch": {"requests": [search, {"vectors": [[0.5] * 32]}]},
        "/v1/rerank": {"query": QUERY, "ids": ["7", "absent"]},
        "/v1/get": {"ids": ["7", "absent"], "vectors": True},
        "/v1/encode": {"queries": [QUERY]},
        "/v1/why": {"id": "7", "search": {"query": QUERY, "k": 1}},
        "/v1/status": None,
        "/v1/upsert": {"documents": [{"id": "new", "text": "the", "metadata": {"a": [1]}}]},
        "/v1/update": {"patches": [{"id": "new", "metadata": {"a": None}}]},
        "/v1/count": {"filter": {"n": 1}},
        "/v1/scan": {"limit": 2, "vectors": True},
        "/v1/delete": {"ids": ["new"]},
        "/v1/compact": {},
        "/v1/set_defaults": {},
        "/v1/scale": {"shards": 0},
        "/api/search": search,
    }
    assert examples.keys() == described["paths"].keys()
    for path, body in examples.items():
        operation, reply = (
            described["paths"][path]["get" if body is None else "post"],
            http(path, body),
        )
        assert reply.status == (400 if path == "/v1/scale" else 200), reply.body
        answer = operation["responses"].get(str(reply.status), operation["responses"]["default"])
        for value, about in [(reply.json, answer), (body, operation.get("requestBody"))]:
            if about:
                jsonschema.validate(
                    value, {**about["content"]["application/json"]["schema"], **described}
                )
    request = described["components"]["schemas"]["SearchRequest"]["properties"]
    assert request["k"]["description"].startswith("Hits wanted")


def test_colbert_s_route_answers_a_get_and_a_post_alike(served, http):
    answer = http("/api/search?" + urlencode({"query": QUERY, "k": 100})).json
    assert answer == http("/api/search", {"query": QUERY, "k": 100}).json
    hits, topk = served.client.search(QUERY, 100).hits, answer["topk"]
    assert [(each["rank"], each["pid"], each["long_text"], each["score"]) for each in topk] == [
        (rank, 7 if hit.id == "7" else hit.id, hit.text, hit.score)
        for rank, hit in enumerate(hits, 1)
    ]
    total = sum(math.exp(hit.score) for hit in hits)
    assert [each["prob"] for each in topk] == pytest.approx(
        [math.exp(h.score) / total for h in hits]
    )
    assert len(http("/api/search?query=river").json["topk"]) == 10


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/search", b"{", "not valid JSON"),
        ("/v1/search", b'{"query": "\xff"}', "not valid JSON"),
        ("/v1/search", b"[" * 100_000, "nested too deeply"),
        ("/v1/search", b'{"query": "a", "filter": {"n": 1, "n": 2}}', "'n' twice"),
        ("/v1/search", b'{"query": "a", "effort": NaN}', "NaN"),
        ("/v1/search", [], "must be an object"),
        ("/v1/search", {}, "query is empty"),
        ("/v1/search", {"query": "a", "filters": {}}, "'filters' is not a field; try filter"),
        ("/v1/search", {"query": "a", "k": "3"}, "k must be a whole number"),
        ("/v1/search", {"query": "a", "k": 2**31}, "k is out of range"),
        ("/v1/search", {"query": "a", "effort": 10**400}, "effort must be from"),
        ("/v1/search", {"query": "\ud800"}, "surrogate"),
        ("/v1/search", {"query": "a", "vectors": [[1]]}, "only one"),
        ("/v1/search", {"vectors": [[1], [1, 2]]}, "same length"),
        ("/v1/search", {"vectors": [["1"]]}, "only numbers"),
        ("/v1/search", {"vectors": [[1e39]]}, "float32"),
        ("/v1/search_batch", {"requests": [{"ids": [1]}]}, "requests[0].ids[0] must be a string"),
        ("/v1/search?k=3", {"query": "a"}, "not in the URL"),
        ("/v1/search?timeout=soon", {"query": "a"}, "timeout must be"),
        ("/api/search?query=a&k=x", None, "k must be a whole number"),
        ("/api/search?query=a&filter=x", None, "filter must be an object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(http, path, body, cause):
    reply = http(path, body)
    assert reply.error == (400, "INVALID_ARGUMENT")
    assert cause in reply.json["error"]["message"]


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.data())
def test_no_value_of_any_field_is_the_server_s_fault(http, described, data):
    names = sorted(described["components"]["schemas"]["SearchRequest"]["properties"])
    given = data.draw(st.dictionaries(st.sampled_from(names), _VALUES, min_size=1, max_size=2))
    assert http("/v1/search", {"query": "river", **given}).status in (200, 400)


def test_no_depth_of_nesting_is_the_server_s_fault(http):
    for depth in range(900, 1000, 2):
        body = b'{"query": "a", "k": %b}' % (b"[" * depth + b"]" * depth)
        assert http("/v1/search", body).status == 400


def test_what_is_not_a_call_is_refused_in_json(http):
    assert http("/v1/absent").error == (404, "UNIMPLEMENTED")
    assert http("/v1/delete").error == (405, "UNIMPLEMENTED")
    assert http("/v1/search", b"", content_length=MAX_BODY_BYTES + 1).error[0] == 413
    assert http("/v1/search", json.dumps({"query": "a"}).encode("utf-8-sig")).status == 200


def test_an_answer_s_vectors_are_written_one_at_a_time():
    vectors = retrieval_pb2.EncodeResponse()
    for _ in range(50):
        wire.fill_vectors(vectors.vectors.add(), np.ones((100, 128)))
    tracemalloc.start()
    try:
        text = dump(write_message(vectors))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert json.loads(text) == {"vectors": [[[1] * 128] * 100] * 50}
    assert peak < 32 * 50 * 100 * 128  # what Python's floats alone would take


def test_an_upsert_warns_of_text_that_got_no_vectors(served, http):
    documents = [{"id": "thai", "text": "สวัสดีครับ"}]
    warnings = served.client.upsert(documents).warnings
    assert isinstance(warnings, list) and "got no vectors" in warnings[0]
    served.client.delete(["thai"])  # since the same text would not be encoded again
    assert http("/v1/upsert", {"documents": documents}).json["warnings"] == warnings
    assert served.client.delete(["thai"]).warnings == []
