"""Parses and formats HOST:PORT, and lists of them. An IPv6 host is written in brackets."""

import re
from collections.abc import Iterable
from ipaddress import ip_address

from latefleet.api.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:50051"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>[\w.-]+)):(?P<port>\d+)", re.ASCII)


def is_address(text: str) -> bool:
    """Whether it is one address, or several with commas between them."""
    return all(_ADDRESS.fullmatch(each.strip()) for each in text.split(","))


def is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def split_addresses(target: str | Iterable[str]) -> list[tuple[str, int]]:
    """The distinct addresses of a list, or of a text with commas between them."""
    listed = target.split(",") if isinstance(target, str) else list(target)
    if not listed:
        raise InvalidArgument("the list of addresses is empty; give at least one HOST:PORT")
    return list(dict.fromkeys(split_address(str(each).strip()) for each in listed))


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
