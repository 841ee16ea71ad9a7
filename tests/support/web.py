"""Calls a server's HTTP port."""

import json
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage, HTTPSConnection
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    headers: HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.status, self.json["error"]["code"]


def connect(url, tls=None):
    address = urlsplit(url).netloc
    return (
        HTTPSConnection(address, timeout=60, context=tls)
        if tls
        else HTTPConnection(address, timeout=60)
    )


def call(url, path, body=None, tls=None, **headers):
    """A GET, or a POST of `body`: bytes as they are, and anything else as JSON."""
    connection = connect(url, tls)
    try:
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, content, named)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()
