"""Run by test_failover.py, with a network and an /etc/hosts of its own."""

import signal
import subprocess

import grpc
import pytest

from latefleet import Client
from shard_worker.rpc.secret import self_signed
from tests.support.isolation import check_isolated
from tests.support.stand_ins import StandIn, search_through, stand_ins
from tests.support.waiting import eventually

HOSTS, PORT = ("127.0.0.2", "127.0.0.3"), 50051


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    check_isolated()
    path = tmp_path_factory.mktemp("etc") / "hosts"
    path.touch()
    subprocess.run(["mount", "--bind", path, "/etc/hosts"], check=True)
    return path


def answerers(client):
    return {client.search("q").request_id.split(":")[0] for _ in range(40)}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_no_search_fails_when_one_host_of_a_name_is_lost(hosts, tmp_path, fault):
    hosts.write_text("".join(f"{host} search.test\n" for host in HOSTS))
    target = f"search.test:{PORT}"
    with stand_ins(tmp_path / "calls", HOSTS, PORT) as (_, processes), Client(target) as client:
        eventually(lambda: answerers(client) == set(HOSTS))
        assert search_through(lambda: processes[0].send_signal(fault), target) == []
        client.delete(["a"])


def test_listed_names_have_their_own_certificates_and_may_appear_later(hosts, tmp_path):
    names, servers = ["search-0.test", "search-1.test"], []
    for name, host in zip(names, HOSTS, strict=True):
        certificate, key = self_signed(name)
        tls = grpc.ssl_server_credentials([(key, certificate)])
        servers.append(StandIn(tmp_path / "calls", host, PORT, tls))
        with open(tmp_path / "ca.crt", "ab") as authorities:
            authorities.write(certificate)
    hosts.write_text(f"{HOSTS[0]} {names[0]}\n")
    with Client([f"{name}:{PORT}" for name in names], tls_ca=tmp_path / "ca.crt") as client:
        assert answerers(client) == {HOSTS[0]}
        hosts.write_text(f"{HOSTS[0]} {names[0]}\n{HOSTS[1]} {names[1]}\n")
        eventually(lambda: answerers(client) == set(HOSTS))
    for each in servers:
        each.server.stop(None)
