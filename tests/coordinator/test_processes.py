"""Several servers in this process stand for the processes of one coordinator."""

import re
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from urllib.request import urlopen

import grpc
import pytest

from coordinator.processes.siblings import Process
from coordinator.search.call import Call
from coordinator.search.encoding import QueryEncoding
from coordinator.updates import follower
from latefleet import Client, DeadlineExceeded, InvalidArgument, Unavailable
from latefleet.api.addresses import split_address
from latefleet.index.reader import Index
from latefleet.index.updates import policy
from latefleet.index.updates.commits import IN_PROCESS
from latefleet.index.updates.swap import switch_to
from tests.support.fleet import Fleet
from tests.support.topics import write_topics
from tests.support.web import call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux divides a port")
ANY_PORT = ("127.0.0.1", 0)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """Two of three processes run. Neither polls the index."""
    monkeypatch.setitem(follower._POLL_SECONDS, True, 3600)
    topics, process = write_topics(tmp_path / "index"), Process(uuid.uuid4().hex, total=3)
    options = {"http": ANY_PORT, "metrics": ANY_PORT, "process": process}
    with Fleet(topics.index, 1, **options) as fleet, ExitStack() as stack:

        def start(number, group=process.group, **changes):
            options = replace(fleet.options, process=Process(group, number, 3), **changes)
            server = fleet.coordinator(options)
            stack.callback(server.drain)
            server.sync(fleet.routes, {})
            return server

        fleet.topics, fleet.start_process, fleet.second = topics, start, start(1)
        yield fleet


def counted(fleet, series):
    with urlopen(f"http://{fleet.report.metrics_address}/metrics") as page:
        found = re.findall(rf'^{series}{{.*process="(\d)"}} (.+)$', page.read().decode(), re.M)
    return {int(process): float(value) for process, value in found}


def test_connections_are_divided_and_one_address_has_everyones_metrics(fleet):
    assert (fleet.second.address, fleet.second.web.address) == (
        fleet.address,
        fleet.report.http_address,
    )
    for _ in range(30):
        with Client(fleet.address) as client:
            client.search(fleet.topics.query(3))
    searches = counted(fleet, "lir_requests_total")
    assert (searches.keys(), sum(searches.values())) == ({0, 1}, 30)
    assert counted(fleet, "lir_process_up") == {0: 1, 1: 1, 2: 0}


def test_a_write_is_seen_at_once_on_any_connection(fleet):
    for number in range(10):
        ids = {"ids": [f"d{number}"]}
        assert call(fleet.url, "/v1/delete", ids).status == 200
        for _ in range(3):
            with Client(fleet.address) as client:
                assert client.get(ids["ids"]) == [None]
                assert client.status().documents == 599 - number


def test_a_write_does_not_succeed_while_a_process_cannot_serve_it(fleet):
    third, release = fleet.start_process(2), threading.Event()
    servers = fleet.server, fleet.second, third

    def fail(generation, call):
        raise Unavailable("it cannot load")

    for publish, error in ((lambda *_: release.wait(60), DeadlineExceeded), (fail, Unavailable)):
        for server in servers:
            server._siblings._publish = publish
        with pytest.raises(error):
            fleet.client.delete(["d1"], timeout=0.5 if error is DeadlineExceeded else 60)
        release.set()


def test_the_address_outlasts_a_process_and_its_replacement_joins_it(fleet):
    fleet.second.drain()
    assert fleet.client.delete(["d1"]).generation == 2
    replacement = fleet.start_process(1)
    assert replacement.address == fleet.address
    assert replacement._router.view.generation == 2


def test_a_starting_process_serves_the_writes_to_an_index_that_was_switched_meanwhile(
    fleet, tmp_path, monkeypatch
):
    other, written = Index.open(write_topics(tmp_path / "other").index), []

    def warm(_):
        monkeypatch.setattr(QueryEncoding, "warm", lambda _: None)
        switch_to(Index.open(fleet.location), other, 1, True)
        written.append(fleet.client.delete(["d1"]).generation)
        load = follower.Follower._load_new_base
        monkeypatch.setattr(
            follower.Follower, "_load_new_base", lambda self: time.sleep(0.5) or load(self)
        )

    monkeypatch.setattr(QueryEncoding, "warm", warm)
    third = fleet.coordinator(
        replace(fleet.options, process=fleet.options.process._replace(number=2))
    )
    served = third._router.view.generation
    third.drain()
    assert [served] == written


def test_only_one_process_compacts_whichever_takes_the_writes(fleet, monkeypatch):
    scheduled = []
    monkeypatch.setattr(policy, "needs_compaction", lambda _: True)
    for server in (fleet.server, fleet.second):
        monkeypatch.setattr(
            server._changes._compactor._due, "set", partial(scheduled.append, server)
        )
    for server in (fleet.server, fleet.second):
        server._changes.delete(["d1"], IN_PROCESS, Call())
    monkeypatch.undo()
    assert scheduled == [fleet.server] * 2


def test_no_other_server_can_share_the_ports(fleet):
    for address in (fleet.address, fleet.report.http_address):
        with pytest.raises(RuntimeError, match="Failed to bind"):
            grpc.server(ThreadPoolExecutor(1)).add_insecure_port(address)
    with pytest.raises(InvalidArgument, match="already in use"):
        fleet.start_process(0, "another", listen=split_address(fleet.address))


def test_a_port_that_another_server_offers_to_share_is_refused(fleet):
    other = grpc.server(ThreadPoolExecutor(1))
    port = other.add_insecure_port("127.0.0.1:0")
    with pytest.raises(InvalidArgument, match="already in use"):
        fleet.start_process(0, "another", listen=("127.0.0.1", port))
