"""Reads the list of tokens. No message quotes an entry, since any part of one could be a token."""

import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter, parse_filter
from latefleet.client.credentials import TOKEN, read_secret

ROLES = ("read", "write", "admin")  # each includes those before it
SHORTEST_TOKEN = 16
_ROLE = rf"({'|'.join(ROLES)})\s*[\s:=]\s*"
_ENTRY = re.compile(rf"{_ROLE}({TOKEN.pattern})(?:\s*(\{{.*))?", re.IGNORECASE | re.ASCII)
_LINE_END = re.compile(r"\r\n|[\r\n]")
_SEPARATOR = re.compile(rf",(?=\s*(?:{_ROLE}|[,#]|$))", re.IGNORECASE | re.ASCII)

_log = logging.getLogger(__name__)


class Grant(NamedTuple):
    role: str
    scope: Filter | None = None  # the documents that exist for the token; None for all


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class TokensReader:
    """Reads one server's tokens file: strictly at first, and then each time that it changes."""

    def __init__(self) -> None:
        self._grants: Mapping[bytes, Grant] | None = None
        self._has_scopes = False

    def __call__(self, file: Path) -> Mapping[bytes, Grant]:
        text, before = read_secret(file).decode("utf-8-sig", "replace"), self._grants
        grants = dict(parse_tokens(text, str(file), strict=before is None))
        self._has_scopes |= any(grant.scope for grant in grants.values())
        # A file that stops short of a scoped token's filter would open every tenant to that token.
        last = _ENTRY.fullmatch(_LINE_END.split(text)[-1].strip())
        if before is not None and self._has_scopes and last and last[3] is None:
            token = digest(last[2])
            if last[1].lower() != "admin" and before.get(token) != grants.get(token):
                grants.pop(token, None)
                _log.warning("%s: the last entry grants nothing until a line break ends it", file)
        self._grants = grants
        return grants


def split_entries(joined: str) -> str:
    """Puts entries on lines of their own. A comma inside a filter separates nothing."""
    return _SEPARATOR.sub("\n", joined)


def parse_tokens(text: str, source: str, strict: bool = True) -> Mapping[bytes, Grant]:
    """The grant of each token's digest.

    Unless `strict`, a faulty entry is logged and grants nothing. So a mistake on one line of a
    running server's file cannot keep a token alive that was removed from another.
    """
    grants: dict[bytes, Grant | None] = {}
    for number, line in enumerate(map(str.strip, _LINE_END.split(text)), 1):
        if not line or line.startswith("#"):
            continue
        try:
            token, grant = _parse_entry(line)
            if _words(grants.setdefault(token, grant)) != _words(grant):
                grants[token] = None
                raise InvalidArgument("its token already has another role or filter; keep one")
        except InvalidArgument as error:
            if strict:
                raise InvalidArgument(f"{source}, entry {number}: {error}") from None
            _log.warning("%s, entry %d grants nothing: %s", source, number, error)
    if strict and not grants:
        raise InvalidArgument(f"{source} holds no token; add one as ROLE:TOKEN, or leave it out")
    return {token: grant for token, grant in grants.items() if grant}


def _parse_entry(line: str) -> tuple[bytes, Grant]:
    if not (entry := _ENTRY.fullmatch(line)):
        raise InvalidArgument(
            f"write ROLE:TOKEN, with a role of {', '.join(ROLES)} and a token of letters, digits "
            "and -._~+/=; a filter in JSON may follow"
        )
    role, token, scope = entry[1].lower(), entry[2], None
    if len(token) < SHORTEST_TOKEN:
        raise InvalidArgument(
            f"a token needs {SHORTEST_TOKEN} characters or more; `openssl rand -hex 24` makes one"
        )
    if entry[3] is not None:
        if role == "admin":
            raise InvalidArgument("admin acts on the whole index, so it takes no filter; use write")
        try:
            scope = parse_filter(entry[3])
        except InvalidArgument:
            raise InvalidArgument(
                "its filter is not valid; give it to `latefleet count --filter` to see why"
            ) from None
        if scope is None:
            raise InvalidArgument("its filter is empty; give a condition, or leave the filter out")
    return digest(token), Grant(role, scope)


def _words(grant: Grant | None) -> tuple[str, str | None] | None:
    """A filter goes by its JSON, since true and 1 are equal to Python."""
    return grant and (grant.role, grant.scope and grant.scope.json)
