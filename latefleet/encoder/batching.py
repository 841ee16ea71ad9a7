"""Shares passes of the model among concurrent queries."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from latefleet.encoder.encoder import Encoder
from latefleet.encoder.tokenization import Window


@dataclass(eq=False)
class _Request:
    window: Window
    vectors: Future[np.ndarray] = field(default_factory=Future)


class QueryBatcher:
    """Thread-safe, with no timer and no thread of its own.

    The caller at the head of the queue encodes its query together with those behind it. So a lone
    caller starts at once, and a batch is whatever arrived during the pass before it.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._queue: deque[_Request] = deque()
        self._changed = threading.Condition()

    def encode(self, text: str, query_maxlen: int | None = None) -> np.ndarray:
        """float32 [tokens, dim], as `Encoder.encode_queries` gives."""
        # A bad query fails here, before it can join anyone's batch.
        request = _Request(self._encoder.tokenizer.query(text, query_maxlen))
        batch: list[_Request] = []
        try:
            with self._changed:
                self._queue.append(request)
                self._changed.wait_for(lambda: request.vectors.done() or self._queue[0] is request)
                if not request.vectors.done():
                    batch = self._next_batch()
            encoded = self._encoder.encode_windows([member.window for member in batch])
            for member, vectors in zip(batch, encoded, strict=True):
                member.vectors.set_result(vectors)
            return request.vectors.result()
        finally:
            # If the pass failed, its other members stay queued and the next of them leads.
            self._leave(request, batch)

    def _next_batch(self) -> list[_Request]:
        batch, tokens = [], 0
        for request in self._queue:
            tokens += len(request.window.ids)
            if batch and tokens > self._encoder.batch_tokens:
                break
            batch.append(request)
        return batch

    def _leave(self, request: _Request, batch: list[_Request]) -> None:
        with self._changed:
            if request in self._queue and (batch or not request.vectors.done()):
                self._queue = deque(
                    other
                    for other in self._queue
                    if other is not request and not other.vectors.done()
                )
                self._changed.notify_all()
