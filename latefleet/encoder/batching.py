"""Batches concurrent queries into shared forward passes of the model."""

import threading
from dataclasses import dataclass

import numpy as np

from latefleet.encoder.encoder import Encoder, batches
from latefleet.encoder.tokenization import Window


@dataclass(eq=False, slots=True)
class _Request:
    window: Window
    vectors: np.ndarray | None = None


class QueryBatcher:
    """Thread-safe, with no timer and no thread of its own.

    The caller at the head of the queue encodes its query together with those behind it. So a lone
    caller starts at once, and a batch is whatever arrived during the pass before it.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._queue: list[_Request] = []
        self._changed = threading.Condition()

    def encode(self, text: str, query_maxlen: int | None = None) -> np.ndarray:
        """float32 [tokens, dim], as `Encoder.encode_queries` gives."""
        # A bad query fails here, before it can join anyone's batch.
        request = _Request(self._encoder.tokenizer.query(text, query_maxlen))
        try:
            with self._changed:
                self._queue.append(request)
                while request.vectors is None and self._queue[0] is not request:
                    self._changed.wait()
                if request.vectors is not None:
                    return request.vectors
                budget = self._encoder.batch_tokens
                batch = next(batches(self._queue, budget, lambda member: member.window))
            encoded = self._encoder.encode_windows([member.window for member in batch])
            with self._changed:
                for member, vectors in zip(batch, encoded, strict=True):
                    member.vectors = vectors
                self._remove(batch)
            return encoded[0]
        except BaseException:
            # The batch's other members stay queued, and the next of them leads.
            with self._changed:
                self._remove([request])
            raise

    def _remove(self, requests: list[_Request]) -> None:
        self._queue = [request for request in self._queue if request not in requests]
        self._changed.notify_all()
