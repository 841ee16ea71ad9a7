"""Batches concurrent queries into shared forward passes of the model."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from latefleet.encoder.encoder import Encoder, batches
from latefleet.encoder.tokenization import Window


class _Request(NamedTuple):
    window: Window
    vectors: Future[np.ndarray]


class QueryBatcher:
    """Thread-safe, with no timer, and it never makes a caller wait.

    A lone query starts at once, and a batch is whatever arrived during the pass before it.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._queue: list[_Request] = []
        self._is_running = False
        self._lock = threading.Lock()

    def submit(self, text: str, query_maxlen: int | None = None) -> Future[np.ndarray]:
        """float32 [tokens, dim], as `Encoder.encode_queries` gives. It may be cancelled."""
        # A bad query fails here, before it can join anyone's batch.
        return self.submit_together([self._encoder.tokenizer.query(text, query_maxlen)])[0]

    def submit_together(self, windows: Sequence[Window]) -> list[Future[np.ndarray]]:
        """They share a pass, if they fit in one."""
        requests = [_Request(window, Future()) for window in windows]
        with self._lock:
            self._queue += requests
            was_running, self._is_running = self._is_running, True
        if not was_running:
            self._start_next()
        return [request.vectors for request in requests]

    def _start_next(self) -> None:
        with self._lock:
            self._queue = [member for member in self._queue if not member.vectors.cancelled()]
            budget = self._encoder.batch_tokens
            batch = next(batches(self._queue, budget, lambda member: member.window), [])
            del self._queue[: len(batch)]
            self._is_running = bool(batch)
        if batch:
            try:
                started = self._encoder.submit([member.window for member in batch])
            except BaseException as error:  # no thread could start, or the caller was interrupted
                started = Future()
                started.set_exception(error)
            started.add_done_callback(partial(self._finish, batch))

    def _finish(self, batch: list[_Request], encoded: Future[list[np.ndarray]]) -> None:
        if error := encoded.exception():  # the first takes it, and the others try again
            with suppress(InvalidStateError):  # it was cancelled
                batch[0].vectors.set_exception(error)
            with self._lock:
                self._queue[:0] = batch[1:]
        else:
            for member, vectors in zip(batch, encoded.result(), strict=True):
                with suppress(InvalidStateError):
                    member.vectors.set_result(vectors[member.window.kept])
        self._start_next()
