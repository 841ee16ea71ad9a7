"""Rewrites the library's error messages to name a command's flags instead of keywords."""

import re
from collections.abc import Callable, Container
from functools import wraps
from typing import Any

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
