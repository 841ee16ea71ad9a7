"""Lets a search be stopped from another thread, even inside a kernel."""

import threading

import numpy as np

from latefleet.api.errors import DeadlineExceeded


class _Flags(threading.local):
    def __init__(self) -> None:
        self.flag = np.zeros(1, np.uint8)


_flags = _Flags()


def flag() -> np.ndarray:
    """uint8 [1]: this thread's searches stop once it is not zero."""
    return _flags.flag


def renew() -> np.ndarray:
    """Gives this thread a new flag, which whoever holds the old one cannot raise."""
    _flags.flag = np.zeros(1, np.uint8)
    return _flags.flag


def share(flag: np.ndarray) -> None:
    """Gives this thread the flag of one that waits for it."""
    _flags.flag = flag


def check() -> None:
    if _flags.flag[0]:
        raise DeadlineExceeded("the search was cancelled")
