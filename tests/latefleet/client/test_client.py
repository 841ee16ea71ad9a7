import socket
import subprocess
import sys
from inspect import iscoroutinefunction, signature
from pathlib import Path
from unittest.mock import Mock

import pytest

import latefleet
from coordinator.web.routes import routes_of
from latefleet import AsyncClient, Client, InvalidArgument, Unavailable
from latefleet.api.addresses import join_address, split_address


def loaded_by(statement):
    program = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_package_and_its_clients_import_only_what_they_need():
    assert not {"grpc", "numpy"} & loaded_by("import latefleet")
    heavy = {"torch", "ray", "numba", "zarr", "faiss"}
    assert not heavy & loaded_by("from latefleet import AsyncClient, Client")


def test_every_exported_name_exists():
    assert [getattr(latefleet, name).__name__ for name in latefleet.__all__] == latefleet.__all__
    assert not hasattr(latefleet, "absent")


def test_a_port_with_no_server_is_unavailable_and_says_what_to_do():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = join_address(*reserved.getsockname())
        with Client(address) as client, pytest.raises(Unavailable, match=f"{address}.*serve"):
            client.search("anything")


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
def test_a_timeout_must_be_positive(timeout):
    with Client("127.0.0.1:0") as client, pytest.raises(InvalidArgument, match="timeout"):
        client.search("anything", timeout=timeout)


@pytest.mark.parametrize("address", ["127.0.0.1:1", "[::1]:65535", "localhost:0"])
def test_an_address_splits_and_joins(address):
    assert join_address(*split_address(address)) == address


@pytest.mark.parametrize("address", ["", "50051", ":1", "http://localhost:1", "localhost:65536"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InvalidArgument, match="HOST:PORT"):
        Client(address)


def test_the_stubs_match_the_protos():
    pytest.importorskip("grpc_tools")
    script = Path(__file__).resolve().parents[3] / "scripts" / "generate_stubs.py"
    checked = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_both_clients_have_a_documented_method_for_each_rpc():
    services = (f"latefleet.v1.{name}" for name in ("Retrieval", "Indexing", "Admin"))
    for route in routes_of(dict.fromkeys(services, Mock())):
        blocking, awaitable = getattr(Client, route.name), getattr(AsyncClient, route.name)
        assert not iscoroutinefunction(blocking)
        assert blocking.__doc__ and "timeout" in signature(blocking).parameters
        assert signature(awaitable).parameters == signature(blocking).parameters
        if route.name == "scan":  # it returns an iterator
            assert hasattr(signature(awaitable).return_annotation, "__aiter__")
            continue
        assert iscoroutinefunction(awaitable)
        assert signature(awaitable) == signature(blocking)
    assert signature(Client.search).return_annotation is latefleet.SearchResult
