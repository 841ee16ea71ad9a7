"""Shares the threads among passes, so that a query does not wait for a batch of documents."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from latefleet.encoder.cpu.program import Pass

_TURN_SHARE = 0.5


class Turns:
    """Passes run one at a time, in the order of asking.

    While others wait, a turn lasts for half the tasks of the shortest of them. So a short pass
    waits for about half its own time, and a long one still gets a third of the threads' time.
    """

    def __init__(self) -> None:
        self._queue: list[Pass] = []
        self._began = 0  # how many tasks the first pass had done when its turn came
        self._changed = threading.Condition()

    @contextmanager
    def take(self, work: Pass) -> Iterator[None]:
        try:
            with self._changed:
                self._queue.append(work)
                self._update(is_new_turn=len(self._queue) == 1)
                self._changed.wait_for(lambda: self._queue[0] is work)
            yield
        finally:
            with self._changed:
                had_turn = self._queue[:1] == [work]
                self._queue = [other for other in self._queue if other is not work]
                if self._queue:
                    self._update(is_new_turn=had_turn)
                    self._changed.notify_all()

    def _update(self, is_new_turn: bool) -> None:
        first, *waiting = self._queue
        if is_new_turn:
            self._began = first.done
        turn = min((int(other.tasks * _TURN_SHARE) + 1 for other in waiting), default=first.tasks)
        first.stop_at(self._began + turn)
