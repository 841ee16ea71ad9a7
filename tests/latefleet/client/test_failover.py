import asyncio
import json
import signal
from pathlib import Path

import grpc
import pytest

from cluster.cli.target import is_cluster
from latefleet import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidArgument,
    LatefleetError,
    Unavailable,
)
from tests.support.isolation import run_isolated
from tests.support.serving import Serve, latefleet
from tests.support.stand_ins import StandIn, search_through, stand_ins
from tests.support.topics import write_topics
from tests.support.waiting import eventually


@pytest.fixture
def log(tmp_path):
    return tmp_path / "calls"


@pytest.fixture
def pair(log):
    servers = [StandIn(log), StandIn(log)]
    yield servers
    for each in servers:
        each.server.stop(None)


def addresses_of(servers):
    return [each.address for each in servers]


def answerers(client, searches=40):
    return {client.search("q").request_id for _ in range(searches)}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_calls_go_on_when_one_of_two_coordinators_is_lost(log, fault):
    async def begin_later():
        async with AsyncClient(addresses) as client:
            results = await asyncio.gather(*(client.search("q") for _ in range(20)))
            for n in range(20):
                await client.delete([f"d{n}"])
        return {each.request_id for each in results}

    with stand_ins(log) as (addresses, processes):
        assert search_through(lambda: processes[0].send_signal(fault), addresses) == []
        assert asyncio.run(begin_later()) == {addresses[1]}
    written = [line for line in log.read_text().splitlines() if line != "q"]
    assert written == [f"d{n}" for n in range(20)]


def test_searches_use_every_address_and_return_to_one_that_is_back(log, pair):
    addresses = addresses_of(pair)
    with Client(", ".join(addresses)) as client:
        assert answerers(client) == set(addresses)
        pair[0].server.stop(None).wait()
        assert answerers(client) == {addresses[1]}
        pair[0] = StandIn(log, port=int(addresses[0].split(":")[1]))
        eventually(lambda: client.search("q").request_id == addresses[0])


def test_a_write_whose_coordinator_dies_is_not_sent_to_another(log):
    with stand_ins(log) as (addresses, _), Client(addresses) as client:
        with pytest.raises(Unavailable):
            client.delete(["die"])
        client.delete(["next"])
    assert log.read_text().split() == ["die", "next"]


@pytest.mark.parametrize(("listed", "attempts"), [(1, 4), (2, 2)])
def test_even_a_large_read_is_tried_again_and_a_write_is_not(log, pair, listed, attempts):
    ids = [f"{n:0100}" for n in range(5_000)]
    with Client(addresses_of(pair[:listed])) as client:
        with pytest.raises(Unavailable, match="shard 1 is lost"):
            client.search("refuse", ids=ids)
        assert len(log.read_text().split()) == attempts
        with pytest.raises(Unavailable, match="shard 1 is lost"):
            client.delete(["refuse"])
        assert len(log.read_text().split()) == attempts + 1


def test_retries_do_not_multiply_a_flood_of_failures(log, pair):
    async def flood():
        async with AsyncClient(pair[0].address) as client:
            searches = (client.search("refuse") for _ in range(500))
            return await asyncio.gather(*searches, return_exceptions=True)

    assert {type(each) for each in asyncio.run(flood())} == {Unavailable}
    assert 500 + 256 <= len(log.read_text().split()) <= 500 + 300


def test_a_slow_search_outlasts_servers_that_allow_fewer_pings(log, monkeypatch):
    def strict(threads, interceptors, options):
        limits = {"min_ping_interval_without_data_ms": 5_000, "max_ping_strikes": 1}
        return usual(threads, options=[(f"grpc.http2.{n}", most) for n, most in limits.items()])

    usual = grpc.server
    monkeypatch.setattr(grpc, "server", strict)
    servers = [StandIn(log), StandIn(log)]
    with Client(addresses_of(servers)) as client:
        client.search("sleep 4.5")
    assert log.read_text().count("sleep") > 1
    for each in servers:
        each.server.stop(None)


def test_the_error_is_a_servers_own_if_any_answered(pair):
    with Client(addresses_of(pair)) as client:
        pair[0].server.stop(None).wait()
        for _ in range(10):
            with pytest.raises(Unavailable, match="shard 1 is lost"):
                client.search("refuse")
        pair[1].server.stop(None).wait()
        with pytest.raises(Unavailable, match=f"no server answers at {client.target}"):
            client.search("q")


def test_a_slow_search_is_not_taken_for_a_frozen_server_and_its_timeout_holds(log, pair):
    with Client(addresses_of(pair)) as client:
        client.search("sleep 4.5")
        with pytest.raises(DeadlineExceeded):
            client.search("sleep 3", timeout=0.5)
    assert log.read_text().splitlines() == ["sleep 4.5", "sleep 3"]


def test_channel_options_replace_the_usual_ones(pair):
    small = {"grpc.max_receive_message_length": 4}
    for options in (small, list(small.items())):
        client = Client(pair[0].address, channel_options=options)
        with client, pytest.raises(LatefleetError, match="larger than max"):
            client.search("q")
    with pytest.raises(InvalidArgument, match="keepalive_time_ms"):
        Client(channel_options={"grpc.keepalive_time_ms": 1.5})


@pytest.mark.parametrize("target", [[], "a:1,", ["a:1", 2], "a:1;b:2"])
def test_a_malformed_list_is_refused(target):
    with pytest.raises(InvalidArgument, match="HOST:PORT"):
        Client(target)


def test_a_commands_target_may_be_a_list():
    assert is_cluster("search-0:50051,[::1]:50052") and not is_cluster("search-0:50051,my-index")


@pytest.mark.ci
@pytest.mark.ray
def test_no_search_of_eight_clients_fails_on_a_real_cluster(tmp_path):
    def listener(address):
        port = int(address.rpartition(":")[2])
        return next(
            process
            for process in server.processes()
            if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections())
        )

    topics = write_topics(tmp_path / "index")
    with Serve(topics.index, "--coordinators", "2") as server:
        addresses = json.loads(server.process.stdout.readline())["addresses"]
        frozen, killed = map(listener, addresses)
        assert search_through(frozen.suspend, addresses, topics.query(0)) == []
        frozen.resume()
        with Client(addresses[0]) as client:
            eventually(client.status)
        assert search_through(killed.kill, addresses, topics.query(0)) == []
        assert " ready " in latefleet("status", ",".join(addresses)).stdout


def test_with_dns_names():
    run_isolated(Path(__file__).with_name("with_names.py"))
