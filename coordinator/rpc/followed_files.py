"""A value that is read again when its files change."""

import logging
from collections.abc import Callable
from pathlib import Path
from stat import S_ISREG
from threading import Lock, Thread
from time import sleep, time
from typing import Generic, TypeVar
from weakref import ref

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
        self._value, self._read, self._files = value, read, [file.absolute() for file in files]
        self._seen: object = None  # the state of the files when they were last read
        self._is_followed, self._starting = read is None, Lock()

    def __reduce__(self) -> tuple:
        return type(self), (self._value, self._read, *self._files)

    @property
    def value(self) -> Value:
        """Only its first use in a process reads the files. After that, a thread does."""
        if not self._is_followed:
            with self._starting:
                if not self._is_followed:
                    self._poll()
                    Thread(target=_follow, args=(ref(self),), name="access", daemon=True).start()
                    self._is_followed = True
        return self._value

    def _poll(self) -> None:
        assert self._read is not None
        state: object
        try:
            stats = [file.stat() for file in self._files]
            if any(abs(time() - each.st_mtime) < _SETTLE_SECONDS for each in stats):
                return
            state = [(each.st_ino, each.st_size, each.st_ctime_ns) for each in stats]
            if state != self._seen and all(S_ISREG(each.st_mode) for each in stats):
                self._value = self._read(*self._files)
        except (OSError, InvalidArgument) as error:
            if (state := str(error)) != self._seen:
                _log.warning("what was read before stays in force, since: %s", error)
        self._seen = state


def _follow(reference: "ref[Followed]") -> None:
    while True:
        sleep(_POLL_SECONDS)
        if (followed := reference()) is None:
            return
        followed._poll()
        del followed
