"""Checks the address to serve on, before anything slow starts."""

import errno
import socket
from ipaddress import ip_address

from latefleet.api.addresses import split_address
from latefleet.api.errors import InvalidArgument

_OPEN_TO_ALL = (
    "would let others on the network read the index and change it; give --tls-cert and --tls-key "
    "with --tokens-file or --tls-client-ca, listen on 127.0.0.1"
)
_RISKS = {
    "--listen": _OPEN_TO_ALL,
    "--http": _OPEN_TO_ALL,
    "--metrics": "shows counts and timings to anyone who can reach it; listen on 127.0.0.1",
}


def check_listen_address(
    address: str, allow_remote: bool, flag: str = "--listen"
) -> tuple[str, int]:
    """Resolves the host to one IP address, since gRPC would succeed on any one of several."""
    name, port = split_address(address)
    try:
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise InvalidArgument(f"cannot listen on {address}: {error}; check {flag}") from None
    family, _, _, _, endpoint = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    host = str(endpoint[0])
    if not ip_address(host).is_loopback and not allow_remote:
        raise InvalidArgument(f"{flag} {address} {_RISKS[flag]}, or pass --allow-remote")
    try:
        socket.create_server(endpoint, family=family).close()
    except OSError as error:
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise InvalidArgument(
            f"cannot listen on {address}: {reason}; choose another address with {flag}"
        ) from None
    return host, port
