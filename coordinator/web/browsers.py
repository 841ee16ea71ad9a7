"""Keeps other sites' pages from using the port through the browser of someone who can reach it."""

import re
from collections.abc import Collection, Mapping
from ipaddress import ip_address

from latefleet.api.errors import PermissionDenied

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def check_site(headers: Mapping[str, str]) -> None:
    """Browsers say where a request comes from, and pages cannot change that. Others say nothing."""
    if "sec-fetch-site" in headers:
        is_ours = headers["sec-fetch-site"] in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        is_ours = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_ours:
        raise PermissionDenied("pages of other sites may not call this server")


def check_host(headers: Mapping[str, str], names: Collection[str]) -> None:
    """A site can point its own name at this address, and its pages then count as ours."""
    host = re.sub(r":\d*$", "", headers.get("host", "localhost")).lower()
    if host == "localhost" or host in names:
        return
    try:
        ip_address(host.strip("[]"))
    except ValueError:
        raise PermissionDenied(
            f"this server has neither tokens nor TLS, and does not know the name {host!r:.100}; "
            "call its IP address, or start it with --http-name NAME"
        ) from None
