"""What a command says when it fails or is interrupted. Errors name its flags, not keywords."""

import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import typer

from cluster.cli.terminal import print_note
from cluster.runtime.signals import handling_stop_signals, interrupt
from latefleet.api.errors import LatefleetError

_KEYWORD = r"[a-z]+_[a-z_]+\b"
_ADVICE = re.compile(rf", or set ({_KEYWORD})[^;.]*")
_ASKED_FOR = re.compile(rf"(?<=\bset ){_KEYWORD}|\b{_KEYWORD}(?= must\b)")


def in_flags(message: str, parameters: Container[str]) -> str:
    """A keyword becomes its flag. Advice to set one that the command lacks is left out."""

    def flag(found: re.Match[str]) -> str:
        return f"--{found[0].replace('_', '-')}" if found[0] in parameters else found[0]

    message = _ADVICE.sub(lambda found: found[0] if found[1] in parameters else "", message)
    return _ASKED_FOR.sub(flag, message)


def naming_flags(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**given: Any) -> None:
        try:
            command(**given)
        except LatefleetError as error:
            if error.args == (str(error),):  # other errors build their message in __str__
                error.args = (in_flags(str(error), given),)
            raise

    return run


@contextmanager
def interruptible(
    note: str = "interrupted; run the same command again to resume",
) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, lets clean-up run, prints `note`, and exits with status 130."""
    try:
        with handling_stop_signals(interrupt):
            yield
    except KeyboardInterrupt:
        print_note(note)
        raise typer.Exit(130) from None
