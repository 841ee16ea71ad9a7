import asyncio
import shutil
from unittest.mock import patch

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from hypothesis import given
from hypothesis import strategies as st

from coordinator.rpc.access import Access
from coordinator.rpc.tokens import ROLES, parse_tokens
from latefleet import AsyncClient, Client, InvalidArgument, Unauthenticated, Unavailable
from latefleet.api.addresses import split_address
from latefleet.client.credentials import Credentials
from latefleet.v1 import admin_pb2, indexing_pb2, retrieval_pb2, shard_pb2
from shard_worker.rpc.secret import Secret, self_signed
from tests.support.fleet import Fleet
from tests.support.topics import DIM

ONES = np.ones((2, DIM), np.float32)
TOKENS = {role: f"{role}-0123456789abcdef" for role in ROLES}
FILE = "".join(f"{role}:{token}\n" for role, token in TOKENS.items())
REFUSALS = {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}


def methods(*modules):
    services = [each for m in modules for each in m.DESCRIPTOR.services_by_name.values()]
    return [f"/{each.full_name}/{method.name}" for each in services for method in each.methods]


def refusal(channel, method, metadata=()):
    """How an empty request is refused, or None if it gets past the guard."""
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
    try:
        next(call, None)
    except grpc.RpcError:
        assert call.code() != grpc.StatusCode.UNAVAILABLE or "manifests" in call.details()
        return call.code().name if call.code() in REFUSALS else None
    finally:
        call.cancel()
    return None


def bearer(token):
    return (("authorization", f"Bearer {token}"),)


@pytest.fixture(scope="module")
def guarded(topics, tmp_path_factory):
    index = shutil.copytree(topics.index, tmp_path_factory.mktemp("guarded") / "index")
    with Fleet(index, access=Access(parse_tokens(FILE, "")), log_requests=True) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    for name in ("localhost", "client", "stranger"):
        for suffix, pem in zip(("crt", "key"), self_signed(name), strict=True):
            (folder / f"{name}.{suffix}").write_bytes(pem)
    return folder


@pytest.mark.parametrize("method", methods(retrieval_pb2, indexing_pb2, admin_pb2, reflection_pb2))
def test_every_public_method_needs_a_known_token_with_its_role(guarded, method):
    for metadata in (
        (),
        bearer("wrong"),
        (("authorization", TOKENS["admin"]),),
        guarded.secret.metadata,
    ):
        assert refusal(guarded.channel, method, metadata) == "UNAUTHENTICATED"
    too_small = {"Upsert": 1, "Update": 1, "Delete": 1, "Scale": 2, "Compact": 2, "SetDefaults": 2}
    denied = too_small.get(method.rpartition("/")[2], 0)
    refusals = [refusal(guarded.channel, method, bearer(TOKENS[role])) for role in ROLES]
    assert refusals == ["PERMISSION_DENIED"] * denied + [None] * (3 - denied)


@pytest.mark.parametrize("method", methods(health_pb2))
def test_health_needs_no_token(guarded, method):
    assert refusal(guarded.channel, method) is None


@pytest.mark.parametrize("method", methods(shard_pb2))
def test_every_shard_method_needs_the_clusters_own_secret(guarded, method):
    with grpc.insecure_channel(guarded.members[0][0].endpoint.address) as channel:
        for metadata in ((), Secret.make(False).metadata, *map(bearer, TOKENS.values())):
            assert refusal(channel, method, metadata) == "UNAUTHENTICATED"
        assert refusal(channel, method, guarded.secret.metadata) is None


def test_clients_send_their_token_and_no_log_or_error_shows_one(guarded, monkeypatch):
    async def search():
        async with AsyncClient(guarded.address) as client:
            return await client.search(ONES)

    stranger = Client(guarded.address, token="unknown-0123456789abcdef")
    with stranger, pytest.raises(Unauthenticated) as raised:
        stranger.search(ONES)
    monkeypatch.setenv("LATEFLEET_TOKEN", TOKENS["read"])
    assert len(asyncio.run(search()).hits) == 10
    assert {"refused", "request"} <= {line["event"] for line in guarded.log()}
    assert "0123456789abcdef" not in f"{guarded.log()} {raised.value} {guarded.options}"


@pytest.mark.parametrize(
    ("host", "options", "encrypted"),
    [
        ("192.0.2.1", {"token": "t"}, True),
        ("192.0.2.1", {"token": "t", "tls_ca": "off"}, False),
        ("192.0.2.1", {}, False),
        ("127.0.0.1", {"token": "t"}, False),
        ("localhost", {"tls_ca": "system"}, True),
    ],
)
def test_a_token_leaves_the_machine_unencrypted_only_if_asked(host, options, encrypted):
    assert (Credentials(host, **options).tls is not None) == encrypted


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_covers_the_public_port_and_the_shards(topics, pems, mutual):
    def search(**options):
        with Client(f"localhost:{split_address(fleet.address)[1]}", **options) as client:
            return len(client.search(ONES, timeout=30).hits)

    def showing(name):
        return {"tls_cert": pems / f"{name}.crt", "tls_key": pems / f"{name}.key"}

    ca = pems / "localhost.crt"
    access = Access.read(None, ca, pems / "localhost.key", pems / "client.crt" if mutual else None)
    assert access.is_safe_remotely == mutual
    with Fleet(topics.index, access=access) as fleet:
        assert search(tls_ca=ca, **showing("client") if mutual else {}) == 10
        wrong = [{}, {"tls_ca": pems / "stranger.crt", **showing("client")}]
        for options in wrong + [{"tls_ca": ca}, {"tls_ca": ca, **showing("stranger")}] * mutual:
            with pytest.raises(Unavailable):
                search(**options)
        shard, own = fleet.members[0][0].endpoint.address, fleet.secret
        for other in (
            Secret(own.token),
            Secret(own.token, *self_signed("shard.latefleet.invalid")),
        ):
            with other.channel(grpc, shard) as channel, pytest.raises(grpc.RpcError) as raised:
                channel.unary_unary("/latefleet.v1.Shard/Status")(b"", 30, own.metadata)
            assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


def test_wrong_tls_files_are_named(pems):
    certificate, key = pems / "localhost.crt", pems / "localhost.key"
    for files, cause in [
        ((certificate, None, None), "both"),
        ((certificate, pems / "client.key", None), "client.key must be"),
        ((certificate, pems / "absent", None), "cannot read .*absent"),
        ((certificate, key, key), "must hold PEM certificates"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            Access.read(None, *files)


def test_tokens_read_the_same_from_the_environment_and_from_files_as_people_save_them(tmp_path):
    expected = parse_tokens(FILE, "")
    with patch.dict("os.environ", LATEFLEET_TOKENS=FILE.strip().replace("\n", ", ")):
        assert Access.read(None, None, None, None).roles == expected
    untidy = "\ufeff# tokens\n\n" + FILE.replace("read:", " READ = ").replace("write:", "write\t")
    (tmp_path / "tokens").write_text(untidy, "utf-8", newline="\r\n")
    assert Access.read(tmp_path / "tokens", None, None, None).roles == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no token"),
        ("read:short", "16 characters"),
        (f"owner:{'s' * 20}", "ROLE:TOKEN"),
        (f"read:{'s' * 20}\nadmin:{'s' * 20}", "entry 2.*another role"),
    ],
)
def test_a_bad_list_of_tokens_is_refused(text, cause):
    with pytest.raises(InvalidArgument, match=cause):
        parse_tokens(text, "tokens")


@given(st.text(max_size=8), st.text(max_size=8))
def test_no_error_quotes_a_token(before, after):
    try:
        assert parse_tokens(f"{before}{TOKENS['read']}{after}", "tokens")
    except InvalidArgument as error:
        assert "0123456789" not in str(error)
