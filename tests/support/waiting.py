"""Waits for a condition, rather than for a time."""

import time

from latefleet import Unavailable


def eventually(condition, seconds=90):
    """The first true value of `condition`, which may raise Unavailable until then."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if outcome := condition():
                return outcome
        except Unavailable as error:
            outcome = error
        assert time.monotonic() < deadline, f"still {outcome!r} after {seconds} s"
        time.sleep(0.02)
