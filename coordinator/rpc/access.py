"""Who may call what on the public port. Tokens and certificates follow their files."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from coordinator.rpc.followed_files import Followed
from coordinator.rpc.tokens import ROLES, Grant, TokensReader, digest, parse_tokens, split_entries
from latefleet.api.errors import InvalidArgument, PermissionDenied, Unauthenticated
from latefleet.api.filters import Filter
from latefleet.client.credentials import read_secret

TOKENS_VARIABLE = "LATEFLEET_TOKENS"
_OPEN = "/grpc.health.v1.Health/"  # probes and load balancers carry no token
_REFLECTION = "/grpc.reflection."
# The role that each method needs. Every one of these keeps to a token's scope. A method that is
# not listed needs `admin`, which cannot have a scope, so a new one starts closed to scoped tokens.
_NEEDED = {
    f"/latefleet.v1.{service}/{method}": role
    for service, role, methods in (
        ("Retrieval", "read", "Search SearchBatch Rerank Get Count Scan Encode Why"),
        ("Admin", "read", "Status"),
        ("Indexing", "write", "Upsert Update Delete"),
    )
    for method in methods.split()
}


class Pems(NamedTuple):
    certificate: bytes
    key: bytes
    client_ca: bytes | None


class Access:
    def __init__(
        self,
        tokens: Mapping[bytes, Grant] | Followed[Mapping[bytes, Grant]] | None = None,
        tls: Followed[Pems] | None = None,
    ) -> None:
        """With no tokens, every call is allowed."""
        self._tokens = (
            tokens if tokens is None or isinstance(tokens, Followed) else Followed(tokens)
        )
        self._tls = tls

    @classmethod
    def read(
        cls, tokens: Path | None, certificate: Path | None, key: Path | None, client_ca: Path | None
    ) -> Self:
        """With no file of tokens, those in the environment count."""
        grants, tls = None, None
        if tokens is not None:
            read = TokensReader()
            grants = Followed(read(tokens), read, tokens)
        elif TOKENS_VARIABLE in os.environ:
            entries = split_entries(os.environ[TOKENS_VARIABLE])
            grants = Followed(parse_tokens(entries, TOKENS_VARIABLE))
        if certificate or key or client_ca:
            if not (certificate and key):
                raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
            files = [certificate, key, *filter(None, [client_ca])]
            tls = Followed(_read_tls(*files), _read_tls, *files)
        return cls(grants, tls)

    def follow(self) -> None:
        """Reads the files now, so that the first call does not read them on the event loop."""
        _ = self.roles, self.pems

    @property
    def roles(self) -> Mapping[bytes, Grant]:
        return self._tokens.value if self._tokens else {}

    @property
    def pems(self) -> Pems | None:
        return self._tls.value if self._tls else None

    @property
    def certificate(self) -> bytes | None:
        return self.pems and self.pems.certificate

    @property
    def is_safe_remotely(self) -> bool:
        return bool(self.pems and (self._tokens or self.pems.client_ca))

    def check(self, method: str, metadata: Mapping[str, str]) -> Filter | None:
        """Raises unless the call is allowed. Returns the scope that it must keep to."""
        if self._tokens is None or method.startswith(_OPEN):
            return None
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "this server needs a token; set LATEFLEET_TOKEN, or send the header "
                "`authorization: Bearer TOKEN`"
            )
        # Looking up a digest tells a timing attacker nothing about the token.
        if (grant := self._tokens.value.get(digest(token.strip()))) is None:
            raise Unauthenticated("this server does not know the token; check which one is sent")
        needed = "read" if method.startswith(_REFLECTION) else _NEEDED.get(method, "admin")
        if ROLES.index(grant.role) < ROLES.index(needed):
            raise PermissionDenied(
                f"this call needs the role {needed}, and the token has {grant.role}"
            )
        return grant.scope


def _read_tls(certificate: Path, key: Path, client_ca: Path | None = None) -> Pems:
    authorities = read_secret(client_ca) if client_ca else None
    pems = Pems(read_secret(certificate), read_secret(key), authorities)
    _check_tls(certificate, key, client_ca)
    return pems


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
