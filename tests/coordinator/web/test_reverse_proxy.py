"""gRPC and JSON through a real nginx, which ends their TLS."""

import shutil
import ssl

import pytest

from coordinator.rpc.access import Access
from coordinator.rpc.tokens import parse_tokens
from latefleet import Client, InvalidArgument, Unauthenticated, Unavailable
from tests.support.fleet import Fleet
from tests.support.nginx import reverse_proxy
from tests.support.web import call

TOKEN = "0123456789abcdef"
OPTIONS = {"http": ("127.0.0.1", 0), "access": Access(parse_tokens(f"write:{TOKEN}", ""))}


@pytest.fixture(scope="module")
def fleet(texts, tmp_path_factory):
    index = shutil.copytree(texts, tmp_path_factory.mktemp("proxied") / "index")
    with Fleet(index, 1, **OPTIONS) as fleet:
        yield fleet


@pytest.fixture
def proxy(fleet, tmp_path):
    with reverse_proxy(tmp_path, fleet) as proxy:
        yield proxy


def connect(proxy, token=TOKEN):
    return Client(proxy.address, token=token, tls_ca=proxy.certificate)


def test_a_client_reads_writes_and_gets_the_servers_own_errors(proxy):
    large = {"id": "large", "text": "toll", "metadata": {"padding": "x" * 2**15}}
    with connect(proxy) as client:
        client.upsert([large | {"id": f"large{n}"} for n in range(40)])  # over nginx's usual limit
        found = client.search("toll", 50, filter={"padding": {"exists": True}})
        assert [hit.metadata for hit in found.hits] == [large["metadata"]] * 40
        with pytest.raises(InvalidArgument, match="has no document 'absent'"):
            client.why("toll", "absent")
    with connect(proxy, TOKEN[::-1]) as stranger, pytest.raises(Unauthenticated):
        stranger.search("toll")


def test_a_client_does_not_trust_a_certificate_that_it_was_not_given(proxy):
    client = Client(proxy.address, token=TOKEN, tls_ca="system")
    with client, pytest.raises(Unavailable, match="TLS settings"):
        client.search("toll")


def test_json_passes_under_a_path_and_other_sites_are_still_refused(proxy):
    def search(**headers):
        return call(proxy.url, "/search/v1/search", {"query": "river"}, tls, **headers)

    tls = ssl.create_default_context(cafile=proxy.certificate)
    token = {"authorization": f"Bearer {TOKEN}"}
    assert len(search(origin=f"https://{proxy.address}", **token).json["hits"]) == 10
    assert search(origin="https://elsewhere.test", **token).error == (403, "PERMISSION_DENIED")
    assert search().error == (401, "UNAUTHENTICATED")


def test_calls_go_on_when_a_coordinator_behind_it_stops(fleet, tmp_path):
    with Fleet(fleet.location, 1, **OPTIONS) as other:
        pass
    with reverse_proxy(tmp_path, other, fleet) as proxy, connect(proxy) as client:
        assert [len(client.search("river").hits) for _ in range(4)] == [10] * 4
        assert client.delete(["p1"]).existed == 1
