"""Restricts a shard's port to the coordinators that hold the cluster's secret."""

import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from types import ModuleType
from typing import Any, Self

import grpc

from latefleet.api.errors import Unauthenticated
from latefleet.wire.transport import open_channel, refusal

_KEY = "latefleet-secret"
_TLS_NAME = "shard.latefleet.invalid"


@dataclass(frozen=True, slots=True, repr=False)
class Secret:
    """Generated each time a cluster starts. With TLS, both ends present the same certificate."""

    token: str
    certificate: bytes | None = None
    key: bytes | None = None

    @classmethod
    def make(cls, tls: bool) -> Self:
        """TLS is self-signed, since an operator's certificate cannot name shards' addresses."""
        return cls(secrets.token_hex(32), *(self_signed(_TLS_NAME) if tls else ()))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ((_KEY, self.token),)

    def channel(self, api: ModuleType, address: str) -> Any:
        """`api` is grpc or grpc.aio."""
        if self.certificate is None:
            return open_channel(api, address, None)
        credentials = grpc.ssl_channel_credentials(self.certificate, self.key, self.certificate)
        return open_channel(api, address, credentials, ("grpc.ssl_target_name_override", _TLS_NAME))

    def server_credentials(self) -> grpc.ServerCredentials | None:
        if self.certificate is None:
            return None
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.certificate, True)


class RequireSecret(grpc.ServerInterceptor):
    """Guards every method, and refuses before any request is read."""

    def __init__(self, secret: Secret) -> None:
        self._token = secret.token.encode()

    def intercept_service(
        self, continuation: Callable, handler_call_details: grpc.HandlerCallDetails
    ) -> grpc.RpcMethodHandler:
        given = dict(handler_call_details.invocation_metadata).get(_KEY, "")
        if hmac.compare_digest(given.encode(), self._token):
            return continuation(handler_call_details)
        message = "this is a shard's internal port; use the address that `latefleet serve` prints"
        return refusal(Unauthenticated(message))


def self_signed(host: str) -> tuple[bytes, bytes]:
    """A PEM certificate for `host` that never expires, and its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host)])
    validity = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), *validity
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private
