"""Keeps a port for the processes of one coordinator.

They all listen with SO_REUSEPORT, so that Linux divides the connections among them. Any program
of the same user could join them, and gRPC servers do by default. So they also share a *guard*: a
socket that is bound to the port, and that allows another bind only while one of them starts.
"""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep

from latefleet.api.addresses import join_address
from latefleet.api.errors import InvalidArgument, Unavailable

_TURN_SECONDS = 15.0  # under the silence for which the controller replaces a process
_UNUSED_HOST = "127.255.255.254"


def new_guard(host: str, port: int) -> socket.socket:
    """Refuses a port that is in use. Port 0 takes any free one."""
    guard = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        # A stopped server's connections stay on its port for a minute.
        guard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        guard.bind((host, port))
    except OSError as error:
        guard.close()
        raise InvalidArgument(
            f"cannot listen on {join_address(host, port)}: {error.strerror}; choose another address"
        ) from None
    guard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return guard


@contextmanager
def lifted(guard: socket.socket) -> Iterator[int]:
    """Gives the port, on which sockets with SO_REUSEPORT may start to listen meanwhile."""
    port = guard.getsockname()[1]
    guard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        yield port
        # Linux allows a bind to the host that was bound last without looking at the guard. This
        # makes it forget a single IPv4 host, but not a wildcard. A new guard is refused either way.
        with suppress(OSError):  # beside an IPv6 host, another server may have the IPv4 ones
            socket.create_server((_UNUSED_HOST, port), reuse_port=True).close()
    finally:
        guard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)


@contextmanager
def turn_to_bind() -> Iterator[None]:
    """A lock among this user's processes. It is a socket's name, which ends with its process."""
    deadline = monotonic() + _TURN_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0latefleet/{os.getuid()}/binding")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or monotonic() > deadline:
                    raise Unavailable(f"it got no turn to open its ports: {error}") from None
            sleep(0.01)
        yield
