"""A number of places, given out in the order that they were asked for."""

import threading
from collections import deque

from coordinator.search.call import Call


class Places:
    """Unlike a semaphore, it lets nobody jump the queue, and a cancelled call stops waiting."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: deque[Call] = deque()
        self._lock = threading.Lock()

    def take(self, call: Call) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(call)
        while True:
            with self._lock:
                if call not in self._waiting:
                    return
                if call.cancelled:
                    self._waiting.remove(call)
                    call.check_cancelled()
            call.inbox.get()

    def leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().inbox.put((None, None))
            else:
                self._free += 1
