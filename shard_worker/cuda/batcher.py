"""Joins the calls that arrive while the GPU is busy."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class Batcher(Generic[Request, Answer]):
    """The first caller to find it idle serves all who wait, so a lone one changes no thread."""

    def __init__(self) -> None:
        self._changed, self._is_busy = threading.Condition(), False
        self.waiting: list[tuple[Request, list[Answer]]] = []

    def call(self, serve: Callable[[list[Request]], list[Answer]], request: Request) -> Answer:
        """If `serve` raises, each caller tries again alone, so that only one at fault sees that."""
        own: list[Answer] = []
        with self._changed:
            self.waiting.append((request, own))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: own or not self._is_busy)
                if own:
                    return own[0]
                batch, self._is_busy = [(request, own)], True
                if any(slot is own for _, slot in self.waiting):
                    batch, self.waiting = self.waiting, []
            try:
                answers = serve([each for each, _ in batch])
                for (_, slot), answer in zip(batch, answers, strict=True):
                    slot.append(answer)
            except Exception:
                if len(batch) == 1:
                    raise
            finally:
                with self._changed:
                    self._is_busy = False
                    self._changed.notify_all()
