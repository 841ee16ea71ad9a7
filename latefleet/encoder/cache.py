"""Loads the model that an index records when it is first needed, and keeps it."""

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from latefleet.encoder.spec import EncoderSpec

if TYPE_CHECKING:
    from latefleet.encoder.encoder import Encoder

LoadEncoder = Callable[[Mapping[str, Any]], "Encoder"]  # takes a manifest's record of its model


class EncoderCache:
    """Holds one encoder at a time. Thread-safe. `model` and `threads` are as in `Encoder`."""

    def __init__(self, model: str | None = None, threads: int | None = None) -> None:
        self._model, self._threads, self._lock = model, threads, threading.Lock()
        self._held: tuple[object, Encoder] | None = None

    def __call__(self, record: Mapping[str, Any], device: str = "cpu") -> "Encoder":
        with self._lock:
            if self._held is None or self._held[0] != (record, device):
                from latefleet.encoder.encoder import Encoder  # slow to import

                self._held, spec = None, EncoderSpec.from_json(record)  # frees the old model first
                encoder = Encoder(spec, model=self._model, device=device, threads=self._threads)
                self._held = (record, device), encoder
            return self._held[1]
