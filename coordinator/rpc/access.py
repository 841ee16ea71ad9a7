"""Who may call what on the public port."""

import hashlib
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from latefleet.api.errors import InvalidArgument, PermissionDenied, Unauthenticated
from latefleet.client.credentials import TOKEN, read_secret

TOKENS_VARIABLE = "LATEFLEET_TOKENS"
ROLES = ("read", "write", "admin")  # each includes those before it
SHORTEST_TOKEN = 16
_ENTRY = re.compile(rf"({'|'.join(ROLES)})\s*[\s:=]\s*({TOKEN.pattern})", re.IGNORECASE | re.ASCII)
_OPEN = "/grpc.health.v1.Health/"  # probes and load balancers carry no token
_READ = ("/latefleet.v1.Retrieval/", "/latefleet.v1.Admin/Status", "/grpc.reflection.")
_WRITE = "/latefleet.v1.Indexing/"


@dataclass(frozen=True, slots=True, repr=False)
class Access:
    roles: Mapping[bytes, str] = field(default_factory=dict)  # by a token's digest
    certificate: bytes | None = None  # these three are PEM
    key: bytes | None = None
    client_ca: bytes | None = None

    @classmethod
    def read(
        cls, tokens: Path | None, certificate: Path | None, key: Path | None, client_ca: Path | None
    ) -> Self:
        """With no file of tokens, those in the environment count."""
        roles = {}
        if tokens is not None:
            roles = parse_tokens(read_secret(tokens).decode("utf-8-sig", "replace"), str(tokens))
        elif TOKENS_VARIABLE in os.environ:
            roles = parse_tokens(os.environ[TOKENS_VARIABLE].replace(",", "\n"), TOKENS_VARIABLE)
        if not (certificate or key or client_ca):
            return cls(roles)
        if not (certificate and key):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        pems = [read_secret(path) if path else None for path in (certificate, key, client_ca)]
        _check_tls(certificate, key, client_ca)
        return cls(roles, *pems)

    @property
    def is_safe_remotely(self) -> bool:
        return bool(self.certificate and (self.roles or self.client_ca))

    def credentials(self) -> grpc.ServerCredentials | None:
        if self.certificate is None:
            return None
        pairs = [(self.key, self.certificate)]
        return grpc.ssl_server_credentials(pairs, self.client_ca, self.client_ca is not None)

    def check(self, method: str, metadata: Mapping[str, str]) -> None:
        if not self.roles or method.startswith(_OPEN):
            return
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "this server needs a token; set LATEFLEET_TOKEN, or send the header "
                "`authorization: Bearer TOKEN`"
            )
        # Looking up a digest tells a timing attacker nothing about the token.
        if (role := self.roles.get(_digest(token.strip()))) is None:
            raise Unauthenticated("this server does not know the token; check which one is sent")
        higher = "write" if method.startswith(_WRITE) else "admin"
        needed = "read" if method.startswith(_READ) else higher
        if ROLES.index(role) < ROLES.index(needed):
            raise PermissionDenied(f"this call needs the role {needed}, and the token has {role}")


def parse_tokens(text: str, source: str) -> dict[bytes, str]:
    """No message quotes an entry, since any part of a malformed one could be a token."""
    roles: dict[bytes, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        where = f"{source}, entry {number}"
        if not (entry := _ENTRY.fullmatch(line)):
            raise InvalidArgument(
                f"{where}: write ROLE:TOKEN, with a role of {', '.join(ROLES)} and a token of "
                "letters, digits and -._~+/="
            )
        role, token = entry[1].lower(), entry[2]
        if len(token) < SHORTEST_TOKEN:
            raise InvalidArgument(
                f"{where}: a token needs {SHORTEST_TOKEN} characters or more; "
                "`openssl rand -hex 24` makes one"
            )
        if roles.setdefault(_digest(token), role) != role:
            raise InvalidArgument(f"{where}: its token already has another role; keep one")
    if not roles:
        raise InvalidArgument(f"{source} holds no token; add one as ROLE:TOKEN, or leave it out")
    return roles


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _check_tls(certificate: Path, key: Path, client_ca: Path | None) -> None:
    """gRPC would only say that it cannot listen."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise InvalidArgument(
            f"{certificate} and {key} must be a PEM certificate and its key, with no password: "
            f"{error}"
        ) from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
    except ssl.SSLError as error:
        raise InvalidArgument(f"{client_ca} must hold PEM certificates: {error}") from None
