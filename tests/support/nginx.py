"""A real nginx on loopback, configured by examples/nginx.conf."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from shard_worker.rpc.secret import self_signed
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "nginx.conf"
_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@dataclass
class Proxy:
    process: subprocess.Popen
    address: str
    url: str
    certificate: Path


@contextmanager
def reverse_proxy(folder, *fleets):
    """In front of one fleet's coordinator, or two."""
    if not shutil.which("nginx"):
        pytest.skip("needs nginx")
    for name, pem in zip(("server.crt", "server.key"), self_signed("localhost"), strict=True):
        (folder / name).write_bytes(pem)
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    ours = {
        "listen 443": f"listen 127.0.0.1:{port}",
        "127.0.0.1:50051;": f"{fleets[0].address} ;",
        "127.0.0.1:50052;": f"{fleets[-1].address} ;",
        "127.0.0.1:8080;": f"{fleets[0].report.http_address} ;",
        "127.0.0.1:8081;": f"{fleets[-1].report.http_address} ;",
    }
    site = EXAMPLE.read_text()
    for example, own in ours.items():
        assert example in site
        site = site.replace(example, own)
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in _TEMPORARY)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; user root; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {temporary}\n{site}}}"
    )
    process = subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    try:
        eventually(lambda: process.poll() is not None or _is_listening(port))
        assert process.poll() is None
        address = f"localhost:{port}"
        yield Proxy(process, address, f"https://{address}/search/", folder / "server.crt")
    finally:
        process.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
