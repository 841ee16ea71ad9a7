"""Lets a search be stopped from another thread, even inside a kernel."""

import threading

import numpy as np

from latefleet.api.errors import DeadlineExceeded


class _Flags(threading.local):
    def __init__(self) -> None:
        self.flag = np.zeros(1, np.uint8)


_flags = _Flags()


def flag() -> np.ndarray:
    """This thread's flag, uint8 [1]. Setting it to 1 stops the thread's searches."""
    return _flags.flag


def renew() -> np.ndarray:
    """Gives this thread a new flag, so that an earlier request cannot cancel the next."""
    _flags.flag = np.zeros(1, np.uint8)
    return _flags.flag


def share(flag: np.ndarray) -> None:
    """Makes this thread obey another thread's flag."""
    _flags.flag = flag


def check() -> None:
    if _flags.flag[0]:
        raise DeadlineExceeded("the search was cancelled")
