"""What the processes of one coordinator ask each other, on Unix sockets that have no files."""

import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any, NamedTuple

from coordinator.processes.ports import lifted, new_guard, turn_to_bind
from coordinator.search.call import Call
from latefleet.api.errors import DeadlineExceeded, LatefleetError, Unavailable

_ANSWER_SECONDS = 2.0
_PUBLISH_SECONDS = 3600.0  # for a caller that set no deadline
_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group


class Process(NamedTuple):
    """One of a coordinator's processes."""

    group: str = ""  # the same for all of them, and for no other coordinator
    number: int = 0
    total: int = 1


class _Reply(NamedTuple):
    value: Any
    guards: list[socket.socket]


class Siblings:
    """Asks the other processes, and answers them. One that is not running is left out."""

    def __init__(
        self,
        process: Process,
        publish: Callable[[int, Call], None],
        read_metrics: Callable[[], Any],
        maintain: Callable[[], None],
    ) -> None:
        self._process, self._publish, self._read_metrics = process, publish, read_metrics
        self._maintain = maintain
        self._others = [n for n in range(process.total) if n != process.number]
        self._guards: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._name(process.number))
        self._listener.listen()
        threading.Thread(target=self._accept, name="siblings", daemon=True).start()

    @contextmanager
    def shared_ports(self, addresses: Sequence[tuple[str, int]]) -> Iterator[list[int]]:
        """The port to listen on for each address: the others', or a free one if this is first."""
        with turn_to_bind(), ExitStack() as stack:
            for reply in self._ask_all("guards", _ANSWER_SECONDS).values():
                if reply and not self._guards:
                    self._guards = reply.guards
                elif reply:
                    _close(reply.guards)
            self._guards = self._guards or [new_guard(*address) for address in addresses]
            yield [stack.enter_context(lifted(guard)) for guard in self._guards]

    def publish(self, generation: int, call: Call) -> None:
        """Returns when the others' searches see `generation`."""
        seconds = min(max(call.deadline - perf_counter(), 0.001), _PUBLISH_SECONDS)
        for reply in self._ask_all("publish", seconds, generation).values():
            if reply is None:
                raise DeadlineExceeded(f"generation {generation} is stored, and still loading")
            if reply.value:
                raise Unavailable(reply.value)

    def maintain(self) -> None:
        """Only the first process does it, or each would run its own copy of the same compaction."""
        if self._process.number == 0:
            self._maintain()
        else:
            with suppress(OSError, json.JSONDecodeError):  # the next write asks again
                self._ask(0, "maintain", _ANSWER_SECONDS)

    def metrics(self) -> dict[int, Any]:
        """By process, of those that answer. It includes this one."""
        replies = self._ask_all("metrics", _ANSWER_SECONDS)
        own = {self._process.number: self._read_metrics()}
        return own | {number: reply.value for number, reply in replies.items() if reply}

    def close(self) -> None:
        with suppress(OSError):  # it is closed already
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
        _close([self._listener, *self._guards])

    def _name(self, number: int) -> str:
        return f"\0latefleet/{self._process.group}/{number}"

    def _ask_all(self, topic: str, seconds: float, generation: int = 0) -> dict[int, _Reply | None]:
        """The reply is None for a process that runs, but did not answer in time."""
        with ThreadPoolExecutor(len(self._others)) as threads:
            asked = {
                n: threads.submit(self._ask, n, topic, seconds, generation) for n in self._others
            }
        replies: dict[int, _Reply | None] = {}
        for number, answer in asked.items():
            try:
                replies[number] = answer.result()
            except (TimeoutError, BlockingIOError):  # the latter when its backlog is full
                replies[number] = None
            except (ConnectionError, json.JSONDecodeError):  # it has ended
                continue
        return replies

    def _ask(self, number: int, topic: str, seconds: float, generation: int = 0) -> _Reply:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(seconds)
            peer.connect(self._name(number))
            _check_user(peer)
            peer.sendall(json.dumps([topic, seconds, generation]).encode())
            peer.shutdown(socket.SHUT_WR)
            first, descriptors, _, _ = socket.recv_fds(peer, 1, 8)
            guards = [socket.socket(fileno=each) for each in descriptors]
            return _Reply(json.loads(first + _read_all(peer)), guards)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                peer, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=[peer], daemon=True).start()

    def _answer(self, peer: socket.socket) -> None:
        with peer, suppress(OSError, json.JSONDecodeError):  # the asker has ended
            _check_user(peer)
            topic, seconds, generation = json.loads(_read_all(peer))
            value = self._read_metrics() if topic == "metrics" else None
            if topic == "maintain":
                self._maintain()
            if topic == "publish":
                try:
                    self._publish(generation, Call(deadline=perf_counter() + seconds))
                except Exception as error:  # silence would pass for success
                    value = str(error) if isinstance(error, LatefleetError) else repr(error)
            guards = [guard.fileno() for guard in self._guards if topic == "guards"]
            reply = json.dumps(value).encode()
            peer.sendall(reply[socket.send_fds(peer, [reply], guards) :])


def _check_user(peer: socket.socket) -> None:
    """A socket without a file has no permissions, so any user could connect, or take its name."""
    option = getattr(socket, "SO_PEERCRED")  # noqa: B009 - only Linux has it
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, option, _CREDENTIALS.size))
    if user != os.geteuid():
        raise ConnectionRefusedError


def _read_all(peer: socket.socket) -> bytes:
    with peer.makefile("rb") as stream:
        return stream.read()


def _close(sockets: list[socket.socket]) -> None:
    for each in sockets:
        each.close()
