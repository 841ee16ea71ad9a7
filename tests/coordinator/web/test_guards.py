"""Tokens, TLS, load and deadlines are gRPC's; and other sites' pages are kept out."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from coordinator.rpc.access import Access
from coordinator.rpc.tokens import ROLES, parse_tokens
from latefleet import InvalidArgument, Overloaded
from latefleet.api.addresses import split_address
from shard_worker.rpc.secret import self_signed
from tests.support.fleet import Fleet
from tests.support.topics import DIM
from tests.support.waiting import eventually
from tests.support.web import call, connect

ANY_PORT = ("127.0.0.1", 0)
SEARCH = {"vectors": [[1] * DIM]}
TOKENS = {role: f"{role}-0123456789abcdef" for role in ROLES}


def test_each_route_needs_the_role_of_its_method(topics):
    access = Access(parse_tokens("\n".join(map(":".join, TOKENS.items())), ""))
    with Fleet(topics.index, http=ANY_PORT, access=access) as fleet:
        http = partial(call, fleet.url, host="any.name.test")
        needs = {}
        for path, operations in http("/openapi.json").json["paths"].items():
            body = b"{" if "post" in operations else None
            assert http(path, body).error == (401, "UNAUTHENTICATED")
            statuses = [
                http(path, body, authorization=f"Bearer {t}").status for t in TOKENS.values()
            ]
            needs.setdefault(ROLES[statuses.count(403)], set()).add(path.rpartition("/")[2])
        assert needs["write"] >= {"upsert", "update", "delete"} and needs["admin"] >= {"scale"}
        assert needs["read"] == {
            "search",
            "search_batch",
            "rerank",
            "count",
            "scan",
            "get",
            "encode",
            "why",
            "status",
        }
        assert http("/api/search?query=a").headers["www-authenticate"] == "Bearer"
        assert (http("/").status, http("/healthz").json) == (200, {"serving": True})


def test_only_the_server_s_own_pages_may_call_it(topics):
    with Fleet(topics.index, http=ANY_PORT, http_names=("search.test",)) as fleet:
        url = fleet.url
        for headers, status in [
            ({}, 200),
            ({"origin": url, "sec_fetch_site": "same-origin"}, 200),
            ({"origin": url}, 200),
            ({"host": "localhost:1"}, 200),
            ({"host": "[::1]:1"}, 200),
            ({"host": "Search.Test"}, 200),
            ({"sec_fetch_site": "cross-site"}, 403),
            ({"sec_fetch_site": "same-site"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
            ({"host": "rebound.test", "sec_fetch_site": "same-origin"}, 403),
            ({"host": "127.0.0.1.rebound.test"}, 403),
        ]:
            assert call(url, "/v1/search", SEARCH, **headers).status == status, headers
        assert "default-src 'none'" in call(url, "/").headers["content-security-policy"]
        with pytest.raises(InvalidArgument, match="change --http"):
            Fleet(topics.index, http=split_address(url.removeprefix("http://")))


def test_mutual_tls_covers_the_port(topics, tmp_path):
    for name in ("localhost", "client"):
        for suffix, pem in zip(("crt", "key"), self_signed(name), strict=True):
            (tmp_path / f"{name}.{suffix}").write_bytes(pem)
    files = (tmp_path / name for name in ("localhost.crt", "localhost.key", "client.crt"))
    with Fleet(topics.index, http=ANY_PORT, access=Access.read(None, *files)) as fleet:
        url = fleet.url.replace("https://127.0.0.1", "https://localhost")
        tls = ssl.create_default_context(cafile=tmp_path / "localhost.crt")
        for refused in (None, tls):
            with pytest.raises(OSError):
                call(url, "/v1/search", SEARCH, refused)
        tls.load_cert_chain(tmp_path / "client.crt", tmp_path / "client.key")
        assert len(call(url, "/v1/search", SEARCH, tls).json["hits"]) == 10


def test_both_ports_share_one_limit_and_a_place_is_always_given_back(topics, caplog):
    with Fleet(topics.index, 1, http=ANY_PORT, max_concurrent=1, max_queued=1) as fleet:
        [[member]], http = fleet.members, partial(call, fleet.url)
        member.hold()
        with closing(connect(fleet.url)) as leaving:
            leaving.request("POST", "/v1/search", str(SEARCH).replace("'", '"'))
            eventually(lambda: member.entered)
            assert http("/v1/search?timeout=0.05", SEARCH).error == (504, "DEADLINE_EXCEEDED")
            assert http("/v1/search", SEARCH).error == (429, "RESOURCE_EXHAUSTED")
            with pytest.raises(Overloaded):
                fleet.client.search(SEARCH["vectors"])
            assert http("/v1/status").status == 200
        eventually(lambda: http("/v1/search", {}).status == 400)  # the shard still holds the first
        member.release.set()
        assert http("/v1/search", SEARCH).status == 200
        assert http("/v1/search", **{"a b": "secret"}).status == 400
    assert not caplog.text


def test_a_deadline_ends_an_upload_that_has_stalled(topics, caplog):
    with (
        Fleet(topics.index, 1, http=ANY_PORT, max_concurrent=1) as fleet,
        closing(connect(fleet.url)) as stalled,
    ):
        stalled.request("POST", "/v1/search?timeout=0.1", b"{", {"content-length": "2"})
        assert stalled.getresponse().status == 504
        assert call(fleet.url, "/v1/search?timeout=5", SEARCH).status == 200
    assert not caplog.text


def test_stopping_finishes_the_requests_that_have_begun(topics):
    def knock():  # a request that met the stop would wait for the end of the held one
        with closing(connect(url)) as connection:
            connection.connect()

    with Fleet(topics.index, 1, http=ANY_PORT) as fleet, ThreadPoolExecutor() as threads:
        [[member]], url = fleet.members, fleet.url
        member.hold()
        reply = threads.submit(call, url, "/v1/search", SEARCH)
        eventually(lambda: member.entered)
        drained = threads.submit(fleet.server.drain)
        eventually(lambda: threads.submit(knock).exception())
        member.release.set()
        assert len(reply.result().json["hits"]) == 10
        drained.result()
