"""Parses and formats HOST:PORT. An IPv6 host is written in brackets."""

import re

from latefleet.api.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:50051"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>[\w.-]+)):(?P<port>\d+)", re.ASCII)


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or len(match["port"]) > 5 or int(match["port"]) > 65535:
        raise InvalidArgument(
            f"{address!r} is not an address; write HOST:PORT, such as {DEFAULT_ADDRESS}, "
            "with a port up to 65535"
        )
    return match["ipv6"] or match["name"], int(match["port"])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
