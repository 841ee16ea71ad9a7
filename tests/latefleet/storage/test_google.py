"""Google's federated credentials. One server on loopback stands for all of Google's services."""

import json
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest

from latefleet.api.errors import InvalidArgument
from latefleet.storage.locations import open_store


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        is_known = form["subject_token"] == ["the pod's"]
        answer = {"access_token": "exchanged", "expires_in": 3600}
        self.send_response(200 if is_known else 400)
        self.end_headers()
        self.wfile.write(json.dumps(answer if is_known else {"error": "invalid_grant"}).encode())

    def do_GET(self):
        self.server.seen.append(self.headers["Authorization"])
        self.send_response(404)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def seen(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, here = [], f"127.0.0.1:{server.server_port}"
        credentials = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://{here}/token",
            "credential_source": {"file": str(tmp_path / "token")},
        }
        (tmp_path / "token").write_text("the pod's")
        (tmp_path / "credentials.json").write_text(json.dumps(credentials))
        for name in [n for n in os.environ if n.startswith(("AWS_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        for name in ("GOOGLE_BASE_URL", "AWS_ENDPOINT_URL"):  # the second allows plain HTTP
            monkeypatch.setenv(name, f"http://{here}")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, here)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.seen
        server.shutdown()


def read():
    return open_store(f"gs://{uuid.uuid4().hex}/index").read("a")


def test_an_external_account_exchanges_its_token_and_sends_the_new_one(seen):
    with pytest.raises(FileNotFoundError):
        read()
    assert seen == ["Bearer exchanged"]


def test_a_refused_exchange_is_a_storage_error_that_gives_the_reason(seen, tmp_path):
    (tmp_path / "token").write_text("another")
    with pytest.raises(OSError, match="invalid_grant"):
        read()
    assert not seen


@pytest.mark.parametrize("content", ["", "[]", '{"type": "external_account"}', '{"type": "new"}'])
def test_a_malformed_file_is_refused_by_its_variables_name(seen, tmp_path, content):
    (tmp_path / "credentials.json").write_text(content)
    with pytest.raises(InvalidArgument, match="GOOGLE_APPLICATION_CREDENTIALS"):
        read()
