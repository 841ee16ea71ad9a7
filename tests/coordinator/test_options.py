"""Every option of every call takes effect or is refused, through every interface."""

import asyncio
import json
from dataclasses import asdict
from importlib import import_module
from inspect import signature

import grpc
import numpy as np
import pytest
from typer.testing import CliRunner

from cluster.cli import app
from coordinator import Searcher
from coordinator.search.root import RootSearcher
from latefleet import AsyncClient, InvalidArgument
from latefleet.langchain import LatefleetRetriever
from latefleet.v1 import retrieval_pb2, retrieval_pb2_grpc
from latefleet.v1.keywords import SearchOptions
from tests.support.fleet import Fleet
from tests.support.web import call as post

QUERY, THAI = "river water of the bridge", "\u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35"
IDS, TEXTS = ["p1", "p2", "p3"], ["toll bridge", "river"]
OPTIONS = {
    "filter": {"n": 2},
    "ids": ["p2"],
    "fields": ["metadata.n"],
    "normalize": True,
    "explain": True,
    "query_maxlen": 5,
    "min_generation": 1,
    "use_defaults": False,
    "use_cache": False,
    "trace": False,
    "offset": 2,
    "min_score": 1000.0,
    "group_by": "n",
    "allow_partial": True,
    "exhaustive": True,
    "ncells": 3,
    "centroid_threshold": 0.1,
    "ndocs": 11,
    "max_vectors": 500,
    "effort": 2.0,
    "colour": 1,
}
OF_RERANK = {
    "filter",
    "fields",
    "normalize",
    "explain",
    "query_maxlen",
    "min_generation",
    "use_cache",
    "trace",
    "min_score",
}
TAKEN = {
    "search": OPTIONS.keys() - {"colour"},
    "search_batch": OPTIONS.keys() - {"colour"},
    "why": OPTIONS.keys()
    - {"colour", "fields", "explain", "allow_partial", "offset", "min_score", "group_by"},
    "rerank": OF_RERANK,
    "rerank_texts": OF_RERANK - {"filter"},
}


@pytest.fixture(scope="module")
def fleet(texts):
    with Fleet(texts, http=("127.0.0.1", 0)) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def searcher(texts):
    return Searcher.open(texts, 2)


def in_python(api, call, options, query=QUERY):
    if call == "search_batch":
        return api.search_batch([query], **options)
    if call == "why":
        return api.why(query, "p2", **options)
    if call == "search":
        return api.search(query, **options)
    return api.rerank(query, **({"ids": IDS} if call == "rerank" else {"texts": TEXTS}), **options)


def over_http(fleet, call, options):
    body = {"query": QUERY, **options}
    body = {
        "search_batch": {"requests": [body]},
        "why": {"search": body, "id": "p2"},
        "rerank": {"ids": IDS, **body},
        "rerank_texts": {"texts": TEXTS, **body},
    }.get(call, body)
    reply = post(fleet.url, f"/v1/{call.removesuffix('_texts')}", body)
    if reply.status == 400:
        raise InvalidArgument(reply.json["error"]["message"])
    return reply.json.get("responses", reply.json)


def outcome(answer):
    """All but its times."""
    answer = answer[0] if isinstance(answer, list) else answer
    answer = answer if isinstance(answer, dict) else asdict(answer)
    return answer.get("reason") or (answer["hits"], answer["warnings"])


@pytest.fixture
def interfaces(fleet, searcher):
    async def awaited(call, options):
        async with AsyncClient(fleet.address) as client:
            return await in_python(client, call, options)

    return [
        lambda *ask: in_python(searcher, *ask),
        lambda *ask: in_python(fleet.client, *ask),
        lambda *ask: asyncio.run(awaited(*ask)),
        lambda *ask: over_http(fleet, *ask),
    ]


def test_no_option_is_left_out_here():
    assert SearchOptions.__optional_keys__ == TAKEN["search"]
    for message, call in (("SearchRequest", "search"), ("RerankRequest", "rerank")):
        names = {
            f.name.removesuffix("_json") for f in getattr(retrieval_pb2, message).DESCRIPTOR.fields
        }
        assert names - {"query", "vectors", "k", "ids", "texts"} == TAKEN[call] - {"ids"}


@pytest.mark.parametrize("call", TAKEN)
def test_an_option_reaches_the_search_or_is_refused(interfaces, call, monkeypatch):
    seen, encode = [], RootSearcher._encode
    monkeypatch.setattr(RootSearcher, "_encode", lambda *a: seen.append(a[2]) or encode(*a))
    plain = outcome(interfaces[0](call, {}))
    for name, value in OPTIONS.items():
        if name == "ids" and call.startswith("rerank"):  # its candidates
            continue
        outcomes = []
        for ask in interfaces:
            if name not in TAKEN[call]:
                with pytest.raises(InvalidArgument, match=name):
                    ask(call, {name: value})
                continue
            seen.clear()
            outcomes.append(outcome(ask(call, {name: value})))
            given = [{**s._asdict(), **s.scope._asdict(), **asdict(s.settings)}[name] for s in seen]
            if name == "filter":
                given = [each and json.loads(each.json) for each in given]
            assert (tuple(value) if isinstance(value, list) else value) in given, name
        assert all(each == outcomes[0] for each in outcomes), name
        if outcomes and name in (OF_RERANK | {"ids"}) - {"min_generation", "use_cache", "trace"}:
            assert outcomes[0] != plain, name


@pytest.mark.parametrize("call", TAKEN)
def test_every_call_heeds_min_generation(interfaces, call):
    for ask in interfaces:
        with pytest.raises(InvalidArgument, match="min_generation is 99"):
            ask(call, {"min_generation": 99})


def test_an_option_with_nothing_to_do_is_named_in_the_warnings(fleet):
    [vectors] = fleet.client.encode([QUERY])
    text, given = fleet.client.search_batch([QUERY, vectors], query_maxlen=8)
    assert text.warnings == [] and "query_maxlen" in given.warnings[0]
    assert fleet.client.rerank(vectors, IDS, query_maxlen=8).warnings == given.warnings
    [warning] = fleet.client.search(QUERY, exhaustive=True, ndocs=5).warnings
    assert "ndocs" in warning


def test_a_field_that_the_server_does_not_know_is_refused(fleet):
    request = retrieval_pb2.RerankRequest(query=QUERY, ids=IDS)
    request.MergeFromString(b"\xa0\x06\x01")
    with pytest.raises(grpc.RpcError, match="field 100 of RerankRequest"):
        retrieval_pb2_grpc.RetrievalStub(fleet.channel).Rerank(request)


def test_the_colbert_route_drops_no_option_and_no_warning(fleet):
    answer = post(fleet.url, "/api/search", {"query": QUERY, "filter": {"N": 1}}).json
    assert (answer["topk"], len(answer["warnings"]), answer["missing_shards"]) == ([], 1, [])
    for parameters in ("colour=1", "k=1&k=2", "filter=x"):
        assert post(fleet.url, f"/api/search?query=river&{parameters}").status == 400


def test_the_retriever_drops_no_option_and_no_warning(searcher, caplog):
    retriever = LatefleetRetriever(client=searcher)
    for name in ("colour", "explain"):
        with pytest.raises(InvalidArgument):
            retriever.invoke(QUERY, **{name: True})
    assert retriever.invoke(QUERY, filter={"N": 1}) == []
    assert "no document has that field" in caplog.text


def run(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


@pytest.mark.parametrize(("call", "more"), [("search", []), ("rerank", IDS), ("why", IDS[:1])])
def test_a_command_passes_on_each_of_its_flags(searcher, monkeypatch, call, more):
    module = import_module(f"cluster.cli.searching.{call}")
    seen, method = [], getattr(searcher, call)
    monkeypatch.setattr(module, "open_target", lambda *given: searcher)
    monkeypatch.setattr(searcher, call, lambda *a, **k: seen.append(k) or method(*a, **k))
    flags = signature(getattr(module, call)).parameters.keys() - {"ids", "trace"}
    for name in flags & OPTIONS.keys():
        value = OPTIONS[name]
        typed = [] if value is True else [*value] if name == "fields" else [json.dumps(value)]
        typed = [value] if isinstance(value, str) else typed
        assert (
            run(call, "index", QUERY, *more, f"--{name.replace('_', '-')}", *typed).exit_code == 0
        )
        given = seen[-1][name]
        assert (json.loads(given.json) if name == "filter" else given) == value


def test_the_commands_print_warnings_and_the_metadata_asked_for(fleet):
    for command in (["search", fleet.address, QUERY], ["rerank", fleet.address, QUERY, *IDS]):
        assert 'warning: the filter names "N"' in run(*command, "--filter", '{"N": 1}').stderr
        shown = run(*command, "--filter", '{"n": 2}', "--fields", "metadata.n").stdout
        assert shown.splitlines()[1].endswith('{"n": 2}') and len(shown.splitlines()) == 2


@pytest.mark.parametrize("query", [THAI, "\U0001f355", "?!"])
def test_a_query_that_the_model_cannot_read_finds_nothing(fleet, searcher, query):
    for api in (searcher, fleet.client):
        before, between, after = api.search_batch([QUERY, query, "river"])
        assert (before.hits, after.hits) == (api.search(QUERY).hits, api.search("river").hits)
        others = (in_python(api, call, {}, query) for call in ("search", "rerank", "rerank_texts"))
        for result in (between, *others):
            assert result.hits == [] and "knows no word" in result.warnings[0]
        with pytest.raises(InvalidArgument, match="knows no word"):
            api.why(query, "p2")
        with pytest.raises(InvalidArgument, match="knows no word"):
            api.encode([QUERY, query])
        late = f"{query} " * 5 + "river"
        assert api.search(late).hits and not api.search(late, query_maxlen=8).hits


@pytest.mark.parametrize("explain", [False, True])
def test_a_text_that_the_model_cannot_read_scores_0_in_a_rerank(searcher, explain):
    long = "of the and " * 120 + "river"
    hits = searcher.rerank(QUERY, texts=["", THAI, long, " "], explain=explain).hits
    [(vectors, passages)] = searcher.root.view.encoding.loaded.encode_passages([long])
    parts = np.split(vectors @ searcher.encode([QUERY])[0].T, passages[:-1, 0].cumsum())
    exact = max(part.max(axis=0).sum() for part in parts)
    assert [hit.id for hit in hits] == ["2", "0", "1", "3"]
    assert [hit.score for hit in hits] == pytest.approx([exact, 0, 0, 0], abs=1e-4)
