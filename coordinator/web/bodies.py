"""Parses a request's JSON body, and refuses duplicate keys, NaN and infinity."""

import json
from collections import Counter
from typing import Any, NoReturn

from latefleet.api.errors import InvalidArgument

# This is lower than gRPC's limit, since parsed JSON takes up to 25 times its size.
MAX_BODY_BYTES = 32 * 2**20


def parse_body(body: bytes) -> Any:
    """An empty body is an empty object."""
    try:
        return json.loads(body or b"{}", object_pairs_hook=distinct, parse_constant=_refuse)
    except ValueError as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None


def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a duplicate key, since keeping only the last could drop half of a filter."""
    if len(found := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidArgument(f"the request has the key {name!r:.60} twice")
    return found


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")
