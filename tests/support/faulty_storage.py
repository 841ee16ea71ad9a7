"""An HTTP proxy on loopback that stands before the S3 server, and fails requests on demand."""

import re
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_CODES = {409: "ConditionalRequestConflict", 501: "NotImplemented", 503: "SlowDown"}


class Proxy(ThreadingHTTPServer):
    """A fault is a status, or what befalls the server's answer: "closed", "reset" or "cut"."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.asked, self.failed = [], []
        self._lock = threading.Lock()
        self.heal()

    def fail(self, fault, matching="", *, times=float("inf"), seconds=float("inf")):
        """For requests whose `METHOD path` the pattern finds. The seconds run from the first."""
        with self._lock:
            self._fault, self._pattern = fault, re.compile(matching)
            self._times, self._seconds, self._ends = times, seconds, None

    def heal(self):
        self.fail(None, times=0)

    def fault_for(self, request):
        with self._lock:
            self.asked.append(request)
            if not (self._times and self._pattern.search(request)):
                return None
            self._ends = self._ends or time.monotonic() + self._seconds
            if time.monotonic() > self._ends:
                return None
            self._times -= 1
            self.failed.append(request)
            return self._fault


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault_for(f"{self.command} {self.path}")
        status, headers, content = _refusal(fault) if isinstance(fault, int) else self._pass(body)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault != "closed":
            with suppress(ConnectionError):
                self.send_response_only(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _pass(self, body):
        """The Host header goes on unchanged, since it is signed."""
        with closing(HTTPConnection(self.server.upstream.removeprefix("http://"))) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            headers = [each for each in answer.getheaders() if each[0] != "Transfer-Encoding"]
            return answer.status, headers, answer.read()


def _refusal(status):
    content = (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>{_CODES[status]}</Code>'
        "<Message>On demand.</Message><CanonicalRequest>a secret</CanonicalRequest></Error>"
    ).encode()
    return status, [("Content-Length", len(content))], content


@contextmanager
def proxying(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
