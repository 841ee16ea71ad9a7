"""Offers searches faster than a server can answer, from the same cores.

A grpcio client spends more CPU time on a call than the server spends on refusing it. So this one
writes ready-made HTTP/2 frames (RFC 9113), and reads nothing of a reply but its status.
"""

import re
import select
import socket
import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

import grpc
import numpy as np

from latefleet.api.addresses import split_address
from latefleet.api.requests import CheckedQuery
from latefleet.api.specs import search_spec
from latefleet.wire import encode_search

Ended = tuple[str, float]  # a call's status, and its seconds

_CONNECTIONS = 4
_TICK_SECONDS = 0.002
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_FRAME = struct.Struct(">IBI")  # the length and the type; flags; the stream
_FRAME_BYTES, _FIRST_WINDOW, _WIDEST_WINDOW = 16_384, 65_535, 2**31 - 1
_FIELDS = {
    ":method": "POST",
    ":scheme": "http",
    ":path": "/latefleet.v1.Retrieval/Search",
    ":authority": "drill",
    "content-type": "application/grpc",
    "te": "trailers",
    "grpc-timeout": "10S",
}
# The first call adds the fields to the connection's table, and later calls give their places in it.
_NEW_FIELDS = "".join(f"@{len(n):c}{n}{len(v):c}{v}" for n, v in _FIELDS.items()).encode()
_KNOWN_FIELDS = bytes(0x80 + 61 + place for place in range(len(_FIELDS), 0, -1))
_STATUS = re.compile(rb"grpc-status(?:\x01(\d)|\x02(\d\d))")
_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
REFUSED = ("RESOURCE_EXHAUSTED", "CANCELLED")


class Flood:
    def __init__(self, address: str, queries: Sequence[CheckedQuery], k: int) -> None:
        self._address = split_address(address)
        spec = search_spec(k, use_cache=False)
        requests = (encode_search(query, spec).SerializeToString() for query in queries)
        self._messages = cycle([struct.pack(">?I", False, len(each)) + each for each in requests])

    def closed_loop(self, clients: int, seconds: float) -> float:
        """Answers a second, when each client waits for its answer and asks again."""
        return self._run(lambda _, ended: clients + ended, seconds, 0)["answered_per_s"]

    def open_loop(self, rate: float, seconds: float) -> dict[str, Any]:
        """Sends `rate` searches a second, without waiting for their answers."""
        return self._run(lambda elapsed, _: elapsed * rate, seconds, _TICK_SECONDS)

    def _run(self, due: Callable[[float, int], float], seconds: float, tick: float) -> dict:
        """`due` says how many calls should have begun, after so many seconds and ended calls."""
        connections = [_Connection(self._address) for _ in range(_CONNECTIONS)]
        turns, ended, begun = cycle(connections), list[Ended](), 0
        start, cpu = time.perf_counter(), time.thread_time()
        while (elapsed := time.perf_counter() - start) < seconds:
            connection = next(turns)
            for _ in range(int(due(elapsed, len(ended))) - begun):
                connection.begin(next(self._messages))
                begun += 1
            connection.flush()
            time.sleep(tick)
            ended += _receive(connections, 0 if tick else _TICK_SECONDS)
        cpu, offered = time.thread_time() - cpu, begun - sum(each.unsent for each in connections)
        codes = Counter(code for code, _ in ended)
        while any(each.calls for each in connections):  # leaves the server idle
            ended += _receive(connections, _TICK_SECONDS)
        for connection in connections:
            connection.close()
        figures = {
            "offered_per_s": offered / seconds,
            "answered_per_s": codes["OK"] / seconds,
            "codes": dict(codes),
            "generator_cores": cpu / seconds,
        }
        for name, kinds in (("answer", ("OK",)), ("refusal", REFUSED)):
            if times := [took for code, took in ended if code in kinds]:
                figures |= {f"{name}_p{p}_s": float(np.percentile(times, p)) for p in (50, 99)}
        return figures


class _Connection:
    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = socket.create_connection(address)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.fileno, self.close = self._socket.fileno, self._socket.close
        self.calls: dict[int, float] = {}  # when each began, by stream
        self._stream, self._window, self._received = -1, _FIRST_WINDOW, b""
        self._waiting: deque[tuple[int, bytes]] = deque()
        # With no table for the server's fields, each status is spelled out.
        settings = struct.pack(">HIHI", 1, 0, 4, _WIDEST_WINDOW)
        window = _frame(_WINDOW, 0, 0, struct.pack(">I", _WIDEST_WINDOW - _FIRST_WINDOW))
        self._socket.sendall(_PREFACE + _frame(_SETTINGS, 0, 0, settings) + window)

    @property
    def unsent(self) -> int:
        return len(self._waiting)

    def begin(self, message: bytes) -> None:
        assert len(message) <= _FIRST_WINDOW, "the query is too long for a stream's first window"
        self._stream += 2
        self.calls[self._stream] = time.perf_counter()
        self._waiting.append((self._stream, message))

    def flush(self) -> None:
        """Sends the calls that flow control allows."""
        frames = []
        while self._waiting and len(self._waiting[0][1]) <= self._window:
            stream, message = self._waiting.popleft()
            self._window -= len(message)
            fields = _NEW_FIELDS if stream == 1 else _KNOWN_FIELDS
            frames.append(_frame(_HEADERS, _END_HEADERS, stream, fields))
            for start in range(0, len(message), _FRAME_BYTES):
                stop = start + _FRAME_BYTES
                frames.append(_frame(_DATA, stop >= len(message), stream, message[start:stop]))
        if frames:
            self._socket.sendall(b"".join(frames))

    def receive(self) -> Iterator[Ended]:
        for kind, flags, stream, body in self._frames():
            if stream in self.calls and kind == _HEADERS and flags & _END_STREAM:
                status = _STATUS.search(body)
                assert status is not None
                yield self._end(stream, _CODES[int(status[1] or status[2])])
            elif stream in self.calls and kind == _RESET:
                yield self._end(stream, "CANCELLED" if int.from_bytes(body) == 8 else "INTERNAL")
            elif kind == _WINDOW and not stream:
                self._window += int.from_bytes(body)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._socket.sendall(_frame(kind, _ACK, 0, body if kind == _PING else b""))
            elif kind == _GO_AWAY:
                raise ConnectionError(f"the server ended the connection: {body[8:]!r}")
        self.flush()

    def _end(self, stream: int, code: str) -> Ended:
        return code, time.perf_counter() - self.calls.pop(stream)

    def _frames(self) -> Iterator[tuple[int, int, int, bytes]]:
        if not (more := self._socket.recv(2**16)):
            raise ConnectionError("the server closed the connection")
        data, start = self._received + more, 0
        while (body := start + _FRAME.size) <= len(data):
            word, flags, stream = _FRAME.unpack_from(data, start)
            if (stop := body + (word >> 8)) > len(data):
                break
            yield word & 0xFF, flags, stream, data[body:stop]
            start = stop
        self._received = data[start:]


def _receive(connections: list[_Connection], seconds: float) -> list[Ended]:
    ready, _, _ = select.select(connections, [], [], seconds)
    return [ended for connection in ready for ended in connection.receive()]


def _frame(kind: int, flags: int, stream: int, body: bytes) -> bytes:
    return _FRAME.pack(len(body) << 8 | kind, flags, stream) + body
