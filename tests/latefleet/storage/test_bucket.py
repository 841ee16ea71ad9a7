"""What is asked of object storage. One server on loopback stands for it and for the metadata."""

import os
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.sources import find_sources
from latefleet.index.building import check_target
from latefleet.storage.locations import open_store


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.path)
        prefix = parse_qs(urlsplit(self.path).query).get("prefix", [None])[0]
        listed = "".join(
            f"<Contents><Key>{key}</Key><Size>{size}</Size>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key, size in self.server.objects.items()
            if prefix and key.startswith(prefix)
        )
        self.send_response(200 if prefix else 404)
        self.end_headers()
        if prefix:
            self.wfile.write(f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    do_PUT = do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.objects, here = [], {}, f"127.0.0.1:{server.server_port}"
        for name in [n for n in os.environ if n.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
            monkeypatch.delenv(name)
        for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
            monkeypatch.setenv(name, f"http://{here}")
        for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
            monkeypatch.setenv(name, f"http://{here}/metadata")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"{here}/metadata")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("scheme", "variable", "value", "is_asked"),
    [
        *((scheme, "LATEFLEET_INSTANCE_CREDENTIALS", "1", True) for scheme in ("s3", "gs", "az")),
        *((scheme, "LATEFLEET_INSTANCE_CREDENTIALS", "", False) for scheme in ("s3", "gs", "az")),
        ("s3", "LATEFLEET_INSTANCE_CREDENTIALS", "0", False),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE", "token", False),
        ("s3", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1/", False),
        ("az", "AZURE_FEDERATED_TOKEN_FILE", "token", False),
    ],
)
def test_a_metadata_server_is_asked_only_on_request(
    server, monkeypatch, scheme, variable, value, is_asked
):
    monkeypatch.setenv(variable, value)
    store = open_store(f"{scheme}://{uuid.uuid4().hex}/index")
    for request in (lambda: store.read("a"), lambda: store.write("a", b"b")):
        with suppress(OSError):
            request()
    assert any(path.startswith("/metadata") for path in server.asked) == is_asked


def test_the_objects_that_consoles_make_for_folders_are_not_files(server):
    server.objects = {"index/": 0, "in/": 0, "in/a.parquet/": 0, "in/a.parquet/0.parquet": 9}
    assert check_target(open_store("s3://b/index"), overwrite=False) == 0
    for path in ("s3://b/in", "s3://b/in/a.parquet", "s3://b/in/*"):
        assert [each.path.key for each in find_sources([path])] == ["in/a.parquet/0.parquet"]


@pytest.mark.parametrize(
    "url", ["s3://key:secret@b/i", "s3://key:secret/more@b/i", "https://b/i?signature=secret"]
)
def test_credentials_in_a_url_are_refused_and_not_repeated(server, url):
    for use in (open_store, lambda url: find_sources([url])):
        with pytest.raises(InvalidArgument) as refusal:
            use(url)
        assert "secret" not in str(refusal.value)
    assert not server.asked


@pytest.mark.parametrize("url", ["s3://", "s3:///i", "s3://b/a//i", "s3://b/../i", "s3://b c/i"])
def test_a_malformed_url_is_refused(server, url):
    for use in (open_store, lambda url: find_sources([url])):
        with pytest.raises(InvalidArgument, match="s3://"):
            use(url)


@pytest.mark.parametrize("is_conditional", [False, True])
def test_a_store_that_ignores_conditional_writes_is_refused(server, monkeypatch, is_conditional):
    def answer(handler):
        handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        is_put, content = handler.command == "PUT", b""
        is_refused = is_put and is_conditional and handler.path in server.objects
        if is_put:
            server.objects[handler.path] = 1
            puts.append(handler.path)
        else:  # a deletion, which obstore may send as one of many
            key, _ = server.objects.popitem()
            content = f"<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>".encode()
        handler.send_response(412 if is_refused else 200)
        handler.send_header("ETag", '"x"')
        handler.end_headers()
        handler.wfile.write(content)

    for method in ("PUT", "POST", "DELETE"):
        monkeypatch.setattr(Handler, f"do_{method}", answer, raising=False)
    name, puts = uuid.uuid4().hex, []
    store = open_store(f"s3://{name}/index")
    if is_conditional:
        assert store.create("a", b"1") and store.create("b", b"2") and len(puts) == 4
        assert list(server.objects) == [f"/{name}/index/a", f"/{name}/index/b"]
    else:
        for _ in range(2):
            with pytest.raises(InvalidArgument, match="ignores conditional writes"):
                store.create("a", b"1")
        assert not server.objects
