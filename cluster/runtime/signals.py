"""Makes SIGINT and SIGTERM unwind the stack alike, so that clean-up runs for both."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt(signum: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


@contextmanager
def handling_stop_signals(
    handler: Callable[[int, FrameType | None], None] | signal.Handlers,
) -> Iterator[None]:
    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    if earlier[signal.SIGHUP] is signal.SIG_IGN:  # started by nohup
        del earlier[signal.SIGHUP]
    for number in earlier:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
