"""What a coordinator and the controller above it tell each other.

The controller polls each coordinator several times a second. A coordinator never calls the
controller, so it keeps serving if the controller dies.
"""

import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from latefleet.api.errors import LayoutRefused, Unavailable
from latefleet.api.status import ShardStatus

ALREADY_CHANGING = "the layout is already changing; try again when that ends"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A loaded replica."""

    name: str  # of its Ray actor
    address: str
    status: ShardStatus
    node_id: str = ""
    gpu_share: tuple[float, float] = (0.0, 0.0)  # what it has reserved, and what it may fill
    gpu: str = ""  # that GPU's id on its node


@dataclass(frozen=True, slots=True)
class Routes:
    """The layout and its replicas' addresses. Every change raises the version."""

    version: int
    shards: int
    replicas: int
    endpoints: tuple[Endpoint, ...]
    awaited: tuple[ShardStatus, ...] = ()  # the replicas that are not loaded yet


@dataclass(frozen=True, slots=True)
class ScaleRequest:
    """A field that is None keeps the service's present setting."""

    shards: int | None
    replicas: int | None
    wait_seconds: float | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True, slots=True)
class Report:
    """A coordinator's answer to a poll."""

    address: str | None  # None until the port is open
    metrics_address: str | None
    http_address: str | None
    version: int  # of the newest routes that it was given
    switched: bool  # whether searches use those routes yet
    using: frozenset[str]  # endpoints that it may still send to
    down: Mapping[str, tuple[float, str]]  # endpoints that do not answer: seconds, and why
    scale: ScaleRequest | None
    logs: tuple[str, ...] = ()


class PendingScale:
    """Blocks a caller's scale request until the controller has fetched it and answered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answer: Future[None] = Future()
        self.request: ScaleRequest | None = None

    def ask(self, request: ScaleRequest) -> None:
        with self._lock:
            if self.request is not None:
                raise LayoutRefused(ALREADY_CHANGING)
            answer = self._answer = Future()
            self.request = request
        answer.result()

    def answer(self, scale_results: Mapping[str, str | None]) -> None:
        """`scale_results` has, by request id, why it was refused, or None if it succeeded."""
        with self._lock:
            if self.request is not None and self.request.id in scale_results:
                refusal, self.request = scale_results[self.request.id], None
                if refusal is None:
                    self._answer.set_result(None)
                else:
                    self._answer.set_exception(LayoutRefused(refusal))

    def close(self) -> None:
        with self._lock:
            if self.request is not None:
                self.request = None
                self._answer.set_exception(Unavailable("the server is stopping"))
