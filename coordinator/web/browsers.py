"""Protects the HTTP port from cross-site requests and DNS rebinding in a user's browser."""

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
    """Refuses cross-site calls. Only browsers send these headers, and pages cannot forge them."""
    if "sec-fetch-site" in headers:
        is_ours = headers["sec-fetch-site"] in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        is_ours = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_ours:
        raise PermissionDenied("pages of other sites may not call this server")


def check_host(headers: Mapping[str, str], names: Collection[str]) -> None:
    """Refuses an unknown Host: a site could point its name at this address to be same-origin."""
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
