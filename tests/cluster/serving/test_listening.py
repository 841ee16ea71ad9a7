import socket
from unittest.mock import Mock

import pytest

from cluster.serving.listening import check_listen_address
from latefleet import InvalidArgument


@pytest.mark.parametrize("address", ["0.0.0.0:50051", "[::]:50051", "0:50051"])
def test_listening_beyond_loopback_must_be_asked_for(address, monkeypatch):
    monkeypatch.setattr(socket, "create_server", bind := Mock())
    with pytest.raises(InvalidArgument, match="--allow-remote"):
        check_listen_address(address, allow_remote=False)
    bind.assert_not_called()
    assert check_listen_address(address, allow_remote=True)[1] == 50051


def test_a_name_becomes_one_address():
    assert check_listen_address("localhost:0", allow_remote=False) == ("127.0.0.1", 0)


def test_a_port_in_use_is_refused_even_if_its_owner_would_share_it():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        address = f"127.0.0.1:{owner.getsockname()[1]}"
        with pytest.raises(InvalidArgument, match="in use"):
            check_listen_address(address, allow_remote=False)
