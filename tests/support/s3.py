"""A real S3 server on loopback: SeaweedFS, with one bucket and one key."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.faulty_storage import proxying
from tests.support.waiting import eventually

BUCKET = "tests"
_PORTS = [
    f"-{part}.port{rpc}" for part in ("master", "volume", "filer", "s3") for rpc in ("", ".grpc")
]


@contextmanager
def seaweed(folder, host="127.0.0.1"):
    """Yields the environment variables that lead a client to the server.

    Version 4.18 holds its second write until it is 15 seconds old.
    """
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((host, 0))) for _ in _PORTS]
        ports = {flag: each.getsockname()[1] for flag, each in zip(_PORTS, held, strict=True)}
    key = {"accessKey": "tests", "secretKey": secrets.token_hex(16)}
    identity = {"name": "tests", "credentials": [key], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *("weed", "server", "-s3", "-dir=.", f"-ip={host}", "-s3.config=s3.json"),
        *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=100"),
        *("-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=64MiB"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    environment = {
        "AWS_ENDPOINT_URL": f"http://{host}:{ports['-s3.port']}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": key["accessKey"],
        "AWS_SECRET_ACCESS_KEY": key["secretKey"],
    }
    log = folder / "weed.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def is_ready():
        assert server.poll() is None, log.read_text()
        return _takes_objects(environment)

    try:
        eventually(is_ready)
        yield environment
    finally:
        server.kill()
        server.wait()
        for flag, port in ports.items():  # no flag moves these sockets
            Path(f"/tmp/seaweedfs-{flag[1:].partition('.')[0]}-grpc-{port}.sock").unlink(True)


def _takes_objects(environment):
    """SeaweedFS makes the bucket when its administrator first writes to it."""
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    bucket = S3Store(
        BUCKET,
        endpoint=environment["AWS_ENDPOINT_URL"],
        access_key_id=environment["AWS_ACCESS_KEY_ID"],
        secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )
    try:
        return bucket.put("ready", b"ready")
    except (BaseError, OSError):
        return None


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on PATH")
    with seaweed(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of an empty prefix. The environment leads to the server."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(s3, monkeypatch):
    """What the environment leads to instead, on the way to the server."""
    with proxying(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
