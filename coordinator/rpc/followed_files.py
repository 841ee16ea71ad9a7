"""A value that is read again when its files change."""

import logging
from collections.abc import Callable
from pathlib import Path
from stat import S_ISREG
from time import time
from typing import Generic, TypeVar

from latefleet.api.errors import InvalidArgument

Value = TypeVar("Value")

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 0.1  # a file that changed more recently may be only half written

_log = logging.getLogger(__name__)


class Followed(Generic[Value]):
    """It can be sent to another node, and then follows the files at the same paths there.

    While the files are absent or cannot be used, the last value stays.
    """

    def __init__(
        self, value: Value, read: Callable[..., Value] | None = None, *files: Path
    ) -> None:
        """`read` takes the files. Links are not resolved, since Kubernetes swaps them."""
        self._read, self._files = read, [file.absolute() for file in files]
        self._last: tuple[Value, object] = value, None  # with the state of the files then
        self._polled = 0.0

    @property
    def value(self) -> Value:
        if self._read and abs((now := time()) - self._polled) > _POLL_SECONDS:
            self._poll(self._read, now)
        return self._last[0]

    def _poll(self, read: Callable[..., Value], now: float) -> None:
        value, seen = self._last
        state: object
        try:
            stats = [file.stat() for file in self._files]
            if any(abs(now - each.st_mtime) < _SETTLE_SECONDS for each in stats):
                return
            state = [(each.st_ino, each.st_size, each.st_ctime_ns) for each in stats]
            if state != seen and all(S_ISREG(each.st_mode) for each in stats):
                value = read(*self._files)
        except (OSError, InvalidArgument) as error:
            if (state := str(error)) != seen:
                _log.warning("what was read before stays in force, since: %s", error)
        self._last, self._polled = (value, state), now
