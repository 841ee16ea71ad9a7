"""A client's token and TLS settings."""

import os
import re
import sys
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from latefleet.api.addresses import is_ip_address
from latefleet.api.errors import InvalidArgument

if TYPE_CHECKING:
    import grpc

TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")
SYSTEM, OFF = "system", "off"
_LARGEST_SECRET = 2**24


class ClientOptions(TypedDict, total=False):
    """An option left out is read from the environment, as `token` from LATEFLEET_TOKEN."""

    token: str | None
    tls_ca: str | Path | None  # a PEM file of authorities, SYSTEM or OFF
    tls_cert: str | Path | None  # with its key, for mutual TLS
    tls_key: str | Path | None


class Credentials:
    def __init__(self, *hosts: str, **options: Unpack[ClientOptions]) -> None:
        if unknown := options.keys() - ClientOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        token, ca, certificate, key = (
            str(options.get(name) or os.environ.get(f"LATEFLEET_{name.upper()}", "")).strip()
            for name in ClientOptions.__annotations__
        )
        if token and not TOKEN.fullmatch(token):
            raise InvalidArgument(
                "a token is letters, digits and -._~+/= alone; give it without its role"
            )
        if bool(certificate) != bool(key):
            raise InvalidArgument("mutual TLS needs both a certificate and its key")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        # A token leaves this machine unencrypted only when that is asked for.
        is_local = all(map(is_loopback, hosts))
        ca = ca or (SYSTEM if certificate or (token and not is_local) else OFF)
        self.tls = None if ca == OFF else _tls("" if ca == SYSTEM else ca, key, certificate)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Returns the headers: the token, and the trace context if OpenTelemetry is in use."""
        if "opentelemetry.trace" not in sys.modules:
            return self._metadata
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers)
        return (*self._metadata, *headers.items())


def is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback if is_ip_address(host) else host == "localhost"


def read_secret(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_SECRET + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_SECRET:
        raise InvalidArgument(f"{path} is over 16 MiB, so it is not a token, key or certificate")
    return content


def _tls(*paths: str) -> "grpc.ChannelCredentials":
    import grpc

    pems = [read_secret(path) if path else None for path in paths]
    for path, pem in zip(paths, pems, strict=True):
        if pem is not None and b"-----BEGIN " not in pem:
            raise InvalidArgument(f"{path} is not in PEM form; give the certificate or key as PEM")
    return grpc.ssl_channel_credentials(*pems)
