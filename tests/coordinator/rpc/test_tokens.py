"""The list of tokens, and how a running server follows its tokens and certificates."""

import os
import pickle
import ssl
import threading
import time

import pytest

from coordinator.rpc import followed_files
from coordinator.rpc.access import Access
from coordinator.rpc.admission import Gate, RequestPool
from coordinator.rpc.tokens import TokensReader, digest, parse_tokens
from latefleet import InvalidArgument, Unauthenticated
from shard_worker.rpc.secret import self_signed
from tests.support.fleet import Fleet
from tests.support.waiting import eventually
from tests.support.web import call

A, B = "a" * 16, "b" * 16
SEARCH = "/latefleet.v1.Retrieval/Search"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(followed_files, "_POLL_SECONDS", 0.01)


def save(path, content, age=10_000):
    path.with_suffix(".new").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    os.utime(path.with_suffix(".new"), (time.time() - age,) * 2)
    path.with_suffix(".new").replace(path)


def scope(access, token):
    try:
        found = access.check(SEARCH, {"authorization": f"Bearer {token}"})
    except Unauthenticated:
        return "unknown"
    return found and found.json


def test_a_filter_may_hold_commas_and_odd_line_breaks(monkeypatch):
    given = '{"tenant": {"in": ["a, b", "#\u2028"]}, "read": 1}'
    monkeypatch.setenv("LATEFLEET_TOKENS", f"read:{A} {given}, admin:{B},")
    access = Access.read(None, None, None, None)
    assert (scope(access, A), scope(access, B)) == (given, None)
    assert parse_tokens(f"read:{A}{given}\r\n", "")[digest(A)].scope.json == given


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"read:{A} {{}}", "filter is empty"),
        (f"read:{A} tenant=acme", "ROLE:TOKEN"),
        (f'read:{A} {{"tenant": ["{B}"]}}', "filter is not valid"),
        (f'read:{A} {{"tenant": "a"}} read:{B}', "filter is not valid"),
        (f'admin:{A} {{"tenant": "a"}}', "takes no filter"),
        (f'read:{A} {{"x": 1}}\nread:{A} {{"x": true}}', "another role or filter"),
        (f'read:{A} {{"x": 1}}\nread:{A}\nread:{A}', "another role or filter"),
    ],
)
def test_a_doubtful_scope_is_refused_and_grants_nothing(text, cause):
    with pytest.raises(InvalidArgument, match=cause) as raised:
        parse_tokens(text, "tokens")
    assert A not in str(raised.value) and B not in str(raised.value)
    assert parse_tokens(text, "tokens", strict=False) == {}


def test_tokens_follow_their_file_in_another_process(tmp_path, caplog, monkeypatch):
    save(file := tmp_path / "tokens", f"read:{A}")
    access = pickle.loads(pickle.dumps(Access.read(file, None, None, None)))
    assert (scope(access, A), scope(access, B)) == (None, "unknown")
    save(file, f'read:{B} {{"t": 1}}\nreed:{A}')
    eventually(lambda: (scope(access, A), scope(access, B)) == ("unknown", '{"t": 1}'))
    assert "entry 2 grants nothing" in caplog.text and A not in caplog.text
    monkeypatch.setattr(followed_files, "_SETTLE_SECONDS", 1_000)
    save(file, f"read:{B}", age=0)  # so new that its filter may be still to come
    assert scope(pickle.loads(pickle.dumps(access)), B) == '{"t": 1}'
    file.unlink()
    eventually(lambda: "stays in force" in caplog.text)
    assert scope(access, B) == '{"t": 1}'
    save(file, "")
    eventually(lambda: scope(access, B) == "unknown")


@pytest.mark.parametrize("start", ["", f'write:{A}aa {{"t": 1}}\n'])
def test_a_file_that_is_cut_short_anywhere_widens_no_token(tmp_path, start):
    read, line = TokensReader(), f'write:{A}aa {{"t": 1}}\n'
    save(file := tmp_path / "tokens", f"{start}read:{B}")
    assert read(file)[digest(B)] == read(file)[digest(B)] == ("read", None)
    save(file, line)
    assert read(file)[digest(f"{A}aa")].scope
    for size in range(len(line)):
        save(file, line[:size])
        assert all(grant.scope for grant in read(file).values())
    save(file, f"{line}read:{B}\n")
    assert digest(B) in read(file)


def test_no_call_waits_for_the_file(tmp_path, monkeypatch):
    save(file := tmp_path / "tokens", f"read:{A}")
    gate = Gate(Access.read(file, None, None, None), RequestPool(1, 1), RequestPool(1, 1), print)
    readers = set()
    monkeypatch.setattr(
        followed_files.Followed, "_poll", lambda _: readers.add(threading.current_thread().name)
    )
    assert gate.check(SEARCH, {"authorization": f"Bearer {A}"}) is None
    eventually(lambda: readers)
    assert readers == {"access"}


def test_the_http_port_follows_its_certificates(topics, tmp_path, caplog):
    old, new, first, second = (self_signed(name) for name in ["localhost"] * 2 + ["client"] * 2)
    files = [tmp_path / name for name in ("server.crt", "server.key", "clients.crt")]

    def answers(server, client):
        (tmp_path / "client.pem").write_bytes(b"".join(client))
        tls = ssl.create_default_context(cadata=server[0].decode())
        tls.load_cert_chain(tmp_path / "client.pem")
        try:
            return (
                call(fleet.url.replace("127.0.0.1", "localhost"), "/healthz", tls=tls).status == 200
            )
        except OSError:
            return False

    for file, pem in zip(files, [*old, first[0]], strict=True):
        save(file, pem)
    with Fleet(topics.index, 1, http=("127.0.0.1", 0), access=Access.read(None, *files)) as fleet:
        save(files[0], new[0])  # its key is still to come
        eventually(lambda: "stays in force" in caplog.text)
        assert answers(old, first) and not answers(old, second)
        save(files[1], new[1])
        eventually(lambda: answers(new, first))
        assert not answers(old, first)
        save(files[2], second[0])
        eventually(lambda: answers(new, second))
        assert not answers(new, first)
