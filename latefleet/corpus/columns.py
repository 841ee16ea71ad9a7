"""Decides which column holds the id, the text or the grade, from the columns' names."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from latefleet.api.errors import InvalidArgument

Fields = Iterator[tuple[int, dict[str, Any]]]  # rows: a line, and column name to value


@dataclass(frozen=True)
class Column:
    """A role, filled by the column called `name` or, if there is none, by one of `aliases`."""

    name: str
    aliases: tuple[str, ...] = ()
    required: bool = True
    chosen: str | None = None  # the column that the user named; it overrides both
    flag: str | None = None  # the command-line flag that sets `chosen`
    unless: str | None = None  # an earlier role whose presence makes this one optional
    outranks_aliases: bool = True  # if false, a file with the name and an alias is ambiguous

    def matches(self, names: Iterable[str]) -> list[str]:
        folded = [(name, _fold(name)) for name in names]
        if self.chosen is not None:
            alike = [name for name, key in folded if key == _fold(self.chosen)]
            return [self.chosen] if self.chosen in alike else alike
        exact = [name for name, key in folded if key == _fold(self.name)]
        if exact and self.outranks_aliases:
            return exact
        return exact + [name for name, key in folded if key in map(_fold, self.aliases)]


@dataclass(frozen=True)
class Schema:
    """The columns of one kind of file. The first is an id."""

    columns: tuple[Column, ...]
    headerless: tuple[tuple[str, ...], ...]  # the order of roles with no header, for each width


@lru_cache(maxsize=256)
def assign(schema: Schema, names: tuple[str, ...]) -> dict[str, str]:
    """Map each role of the schema that is present to the name of its column."""
    assigned: dict[str, str] = {}
    for column in sorted(schema.columns, key=lambda column: column.chosen is None):
        found = column.matches(name for name in names if name not in assigned.values())
        choose = f", or name one with {column.flag}" if column.flag else ""
        if len(found) > 1:
            raise InvalidArgument(
                f"{found[0]!r} and {found[1]!r} could each be the {column.name} column; "
                f"leave just one called {column.name!r}{choose}"
            )
        if found:
            assigned[column.name] = found[0]
        elif column.chosen is not None:
            raise InvalidArgument(
                f"{column.flag} is {excerpt(column.chosen)}, but the columns are "
                f"{excerpt(list(names), 200)}; name one that plays no other part"
            )
        elif column.required and column.unless not in assigned:
            raise InvalidArgument(
                f"no {column.name} column among {excerpt(list(names), 200)}; "
                f"call it one of: {', '.join((column.name, *column.aliases))}{choose}"
            )
    return assigned


def excerpt(value: object, characters: int = 60) -> str:
    """A value as an error message shows it: short, with control characters escaped."""
    shown = repr(value)
    return shown if len(shown) <= characters else f"{shown[:characters]}..."


@lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
