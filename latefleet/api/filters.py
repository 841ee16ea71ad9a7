"""Reads a filter on metadata into a tree. Values stay data: nothing here becomes query text."""

import json
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from math import isfinite
from typing import Any, NamedTuple, TypeAlias

from latefleet.api.errors import InvalidArgument
from latefleet.api.literals import (
    Period,
    has_year_last,
    read_code,
    read_month,
    read_number,
    read_period,
)
from latefleet.api.metadata import plain

MAX_FILTER_DEPTH = 16
MAX_FILTER_CONDITIONS = 1024
MAX_FILTER_CHARACTERS = 2**22
_MAX_CACHED_CHARACTERS = 4096
_MAX_LIST_PATH_CHARACTERS = 1024  # each condition on an item repeats the path
_MAX_WARNINGS = 8
_MAX_NAMED_FIELDS = 20
_LOWER, _UPPER = ("gt", "gte"), ("lt", "lte")
_OPERATORS = ("eq", "ne", "in", "nin", *_LOWER, *_UPPER, "exists", "contains", "elem_match")
_SEPARATOR = "\x1e"  # between a filter and its scope; JSON cannot hold it

Value: TypeAlias = str | int | float | bool | Period
TYPE_NAMES: dict[type, str] = {
    str: "text",
    int: "number",
    float: "number",
    bool: "boolean",
    Period: "timestamp",
    dict: "object",
    list: "list",
    type(None): "null",
}
SEPARATED = "number with separators"  # stored text such as 1,234, never read as a number
# Other kinds of stored text: digits with a leading zero such as 007 (CODE), text that is not a
# date (UNDATED), and text that is neither a date nor a number (WORDS).
CODE, UNDATED, WORDS = TEXT_KINDS = "code", "undated", "words"


class AnyOf(NamedTuple):
    field: str
    by_type: Mapping[str, tuple[Value, ...]]  # distinct values, by their names in TYPE_NAMES
    expects_list: bool = False
    is_exact: bool = False  # stored text is not read as the number or boolean that it spells


class Between(NamedTuple):
    field: str
    ends: tuple[tuple[str, Value | None, Value | None], ...]  # a type, and the bounds read as it
    with_low: bool
    with_high: bool


class Exists(NamedTuple):
    field: str


class Not(NamedTuple):
    part: "Condition"


class Joined(NamedTuple):
    needs_all: bool
    parts: tuple["Condition", ...]


class Item(NamedTuple):
    """One object in a field meets a condition, whose own fields are whole paths."""

    field: str
    part: "Condition"


Condition: TypeAlias = AnyOf | Between | Exists | Item | Not | Joined


class Filter(NamedTuple):
    json: str
    condition: Condition
    fields: frozenset[str]
    scope: "Filter | None" = None  # must hold too. Warnings cover only the documents that pass it

    def with_scope(self) -> Condition:
        if self.scope is None:
            return self.condition
        if self.condition == _EMPTY.condition:
            return self.scope.with_scope()
        return Joined(True, (self.scope.with_scope(), self.condition))


_EMPTY = Filter("{}", Joined(True, ()), frozenset())


def check_filter(given: Mapping[str, Any] | None) -> Filter | None:
    if given is None:
        return None
    try:
        return parse_filter(json.dumps(given, default=_plain))
    except InvalidArgument:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"the filter cannot be written as JSON: {error}") from None


def parse_filter(text: str) -> Filter | None:
    """Returns None for the empty object, which every document passes."""
    if len(text) > MAX_FILTER_CHARACTERS:
        raise InvalidArgument(f"the filter is over {MAX_FILTER_CHARACTERS:,} characters of JSON")
    return (_parse if len(text) > _MAX_CACHED_CHARACTERS else _parse_cached)(text)


def within(filter: Filter | None, scope: Filter | None) -> Filter | None:
    """Restricts a filter, or the lack of one, to the documents that pass `scope`."""
    if scope is None:
        return filter
    filter = filter or _EMPTY
    own, _, _ = filter.json.partition(_SEPARATOR)
    scope = within(filter.scope, scope) if filter.scope else scope
    assert scope is not None
    return filter._replace(json=f"{own}{_SEPARATOR}{scope.json}", scope=scope)


def none_of(field: str, values: Iterable[str | float | bool]) -> Filter:
    """A scope that leaves out the documents with any of these values, exactly as stored."""
    listed = list(values)
    condition = Not(AnyOf(field, _by_type(listed), is_exact=True))
    return Filter(json.dumps([field, listed]), condition, frozenset())


def parse_scoped(text: str) -> Filter | None:
    """Reads the `json` of any Filter. What a caller sends goes to `parse_filter` instead."""
    own, _, scope = text.partition(_SEPARATOR)
    filter = none_of(*json.loads(own)) if own.startswith("[") else parse_filter(own)
    return within(filter, parse_scoped(scope) if scope else None)


def filter_warnings(
    filter: Filter, field_types: Mapping[str, Collection[str]], known_fields: Iterable[str]
) -> list[str]:
    """Warns of conditions that are likely mistakes, given the `TYPE_NAMES` each field holds."""
    warnings: dict[str, None] = {}
    known = sorted(set(known_fields))
    for leaf in _leaves(filter.condition) if filter.fields else ():
        field, stored = _show(leaf.field), field_types.get(leaf.field, ())
        if not stored:
            hint = _spelling_hint(leaf.field, known)
            warnings[f"the filter names {field}, but no document has that field{hint}"] = None
        elif mismatch := _mismatch(leaf, set(stored)):
            warnings[f"the filter compares {field} with {mismatch}"] = None
        if len(warnings) == _MAX_WARNINGS:
            break
    return list(warnings)


def _spelling_hint(field: str, known: list[str]) -> str:
    if not known:
        return ""
    by_folded = {name.casefold(): name for name in known}
    close = [by_folded[name] for name in get_close_matches(field[:256].casefold(), by_folded)]
    named = list(dict.fromkeys(close + known))[:_MAX_NAMED_FIELDS]
    return f"; check its spelling and letter case. Fields include {', '.join(map(_show, named))}"


def _mismatch(leaf: AnyOf | Between | Exists | Item, stored: set[str]) -> str | None:
    if isinstance(leaf, Exists):
        return None
    if isinstance(leaf, Item):
        return None if "object" in stored else "`elem_match`, but it holds no objects"
    if isinstance(leaf, AnyOf):
        compared = set(leaf.by_type)
        missing = compared - stored
    else:
        compared = {name for name, _, _ in leaf.ends}
        missing = set() if compared & stored else compared - {CODE, "month"}
    if missing:
        return (
            f"a value of type {' or '.join(sorted(missing))}, but its stored values are of type "
            f"{' or '.join(sorted(stored.difference(TEXT_KINDS)))}"
        )
    if SEPARATED in stored and "number" in compared:
        return (
            "a number, but some of its stored values are text such as 1,234 or 12,5, which no "
            "number matches; save them as 1234 or 12.5"
        )
    if isinstance(leaf, AnyOf):
        if leaf.expects_list and "text" in compared and "list" not in stored:
            return "`contains`, but it holds no lists, so only the whole text matches, never a part"
    elif "text" in compared and stored & {"number", "timestamp"}:
        return (
            "a range of text, in the order of code points, but some of its stored values are "
            "numbers or timestamps; write the bounds as 1234.5 or 2025-03-01"
        )
    elif compared & {CODE, "timestamp"} and (WORDS if CODE in compared else UNDATED) in stored:
        return (
            "a range of numbers or dates, but some of its stored values are other text, which "
            "is in no such range; save them as 1234.5 or 2025-03-01"
        )
    return None


def _parse(text: str) -> Filter | None:
    try:
        given = json.loads(text, object_pairs_hook=_distinct)
    except InvalidArgument:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the filter is not valid JSON: {error}") from None
    if given == {}:
        return None
    condition = _condition(given, 1)
    fields = [leaf.field for leaf in _leaves(condition)]
    if len(fields) > MAX_FILTER_CONDITIONS:
        raise InvalidArgument(
            f"the filter has over {MAX_FILTER_CONDITIONS:,} conditions; use `in` for many values"
        )
    return Filter(text, condition, frozenset(fields))


_parse_cached = lru_cache(maxsize=256)(_parse)


def _condition(given: Any, depth: int, prefix: str = "") -> Condition:
    """`prefix` is the path that the fields are below, with its dot."""
    if depth > MAX_FILTER_DEPTH:
        raise InvalidArgument(f"the filter nests more than {MAX_FILTER_DEPTH} levels deep")
    if not isinstance(given, dict) or not given:
        raise InvalidArgument(
            f'a filter is an object such as {{"year": {{"gte": 2020}}}}, not {_show(given)}'
        )
    parts: list[Condition] = []
    for key, value in given.items():
        word = key.removeprefix("$")
        if word == "not":
            parts.append(Not(_condition(value, depth + 1, prefix)))
        elif word not in ("and", "or"):
            operators = value if isinstance(value, dict) else {"eq": value}
            parts += _on_field(prefix + key, operators, depth)
        elif isinstance(value, list) and value:
            joined = tuple(_condition(each, depth + 1, prefix) for each in value)
            parts.append(Joined(word == "and", joined))
        else:
            raise InvalidArgument(f"{key!r} takes a list of filters, not {_show(value)}")
    return parts[0] if len(parts) == 1 else Joined(True, tuple(parts))


def _on_field(field: str, given: dict[str, Any], depth: int) -> Iterator[Condition]:
    operators = _distinct([(name.removeprefix("$"), value) for name, value in given.items()])
    where = f"the filter on {_show(field)}"
    if field != field.encode(errors="replace").decode():
        raise InvalidArgument(f"{where}: that name is not valid Unicode")
    if not operators or operators.keys() - _OPERATORS:
        found = _show(min(operators.keys() - _OPERATORS, default={}))
        raise InvalidArgument(
            f"{where} has {found}, but the operators are {', '.join(_OPERATORS)}; name a nested "
            "field as outer.inner"
        )
    for name, value in operators.items():
        if name == "exists":
            if not isinstance(value, bool):
                raise InvalidArgument(f"{where}: exists takes true or false, not {_show(value)}")
            yield Exists(field) if value else Not(Exists(field))
        elif name == "elem_match":
            yield _item(field, value, depth, where)
        elif name in ("in", "nin") and not isinstance(value, list):
            raise InvalidArgument(f"{where}: {name} takes a list, not {_show(value)}")
        elif name not in (*_LOWER, *_UPPER):
            values = _by_type(_values(value if name in ("in", "nin") else [value], where))
            matches = AnyOf(field, values, name == "contains")
            yield Not(matches) if name in ("ne", "nin") else matches
    lows = [_value(operators[name], where) for name in _LOWER if name in operators]
    highs = [_value(operators[name], where) for name in _UPPER if name in operators]
    if bounds := lows + highs:
        kinds = {isinstance(bound, str | Period) for bound in bounds}
        if len(lows) > 1 or len(highs) > 1 or len(kinds) > 1 or bool in map(type, bounds):
            raise InvalidArgument(
                f"{where}: a range has one bound at each end at most, both numbers or both text"
            )
        if any(isinstance(bound, str) and has_year_last(bound) for bound in bounds):
            raise InvalidArgument(
                f"{where}: a date such as 03/01/2025 has two readings; write it as 2025-03-01"
            )
        low, high = (next(iter(end), None) for end in (lows, highs))
        # If one bound is a date and the other is not, each becomes a condition of its own.
        for pair in [(low, high)] if _ends(low, high) else [(low, None), (None, high)]:
            yield Between(field, _ends(*pair), "gte" in operators, "lte" in operators)


def _item(field: str, given: Any, depth: int, where: str) -> Item:
    names = {name.removeprefix("$") for name in given} if isinstance(given, dict) else set()
    if names <= set(_OPERATORS) and not (names and all(type(v) is dict for v in given.values())):
        raise InvalidArgument(
            f'{where}: elem_match takes a filter on an item\'s fields, such as {{"size": 4}}, not '
            f"{_show(given)}. For a list of plain values, leave it out"
        )
    if len(field) > _MAX_LIST_PATH_CHARACTERS:
        raise InvalidArgument(
            f"{where}: elem_match takes a path of up to {_MAX_LIST_PATH_CHARACTERS:,} characters"
        )
    return Item(field, _condition(given, depth + 1, f"{field}."))


def _by_type(values: Sequence[Value]) -> dict[str, tuple[Value, ...]]:
    found: dict[str, tuple[Value, ...]] = {}
    for kind in dict.fromkeys(map(type, values)):
        alike = dict.fromkeys([value for value in values if type(value) is kind])
        found[TYPE_NAMES[kind]] = (*found.get(TYPE_NAMES[kind], ()), *alike)
    return found


def _ends(low: Value | None, high: Value | None) -> tuple[tuple[str, Any, Any], ...]:
    """Reads the bounds as every type that fits both, else as text. "2025" is number and year."""
    lows = _interpretations(high if low is None else low)
    highs = _interpretations(low if high is None else high)
    shared = lows.keys() & highs.keys()
    return tuple(
        (name, None if low is None else lows[name], None if high is None else highs[name])
        for name in sorted(shared - {"text"} or shared)
    )


def _interpretations(bound: Value | None) -> dict[str, Value | None]:
    if isinstance(bound, Period):  # a stored month can be in a range of dates
        return {"timestamp": bound, "month": bound}
    if not isinstance(bound, str):
        return {"number": bound}
    number = read_number(bound) if (code := read_code(bound)) is None else code
    month = read_month(bound)
    found = {"text": bound, "number": number, CODE: number, "timestamp": month, "month": month}
    return {name: value for name, value in found.items() if value is not None}


def _values(given: list[Any], where: str) -> list[Value]:
    """Text that starts with no digit is no date. Passing it by keeps a long `in` quick."""
    return [v if type(v) is str and not "0" <= v < ":" else _value(v, where) for v in given]


def _value(value: Any, where: str) -> Value:
    if isinstance(value, str):
        return read_period(value) or value
    if isinstance(value, int) or (isinstance(value, float) and isfinite(value)):
        return value
    hint = {type(None): "; use exists", list: "; use in"}.get(type(value), "")
    raise InvalidArgument(
        f"{where}: a value is text, a finite number, true or false, not {_show(value)}{hint}"
    )


def _leaves(condition: Condition) -> Iterator[AnyOf | Between | Exists | Item]:
    if isinstance(condition, Joined):
        yield from (leaf for part in condition.parts for leaf in _leaves(part))
    elif isinstance(condition, Not):
        yield from _leaves(condition.part)
    else:
        yield condition
        yield from _leaves(condition.part) if isinstance(condition, Item) else ()


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise InvalidArgument(f"the filter has {_show(key)} twice; join them with `and`")
        members[key] = value
    return members


def _plain(value: Any) -> Any:
    if (written := plain(value)) is not value:
        return written
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _show(value: Any) -> str:
    is_scalar = isinstance(value, str | bool | None)
    return f"{json.dumps(value):.60}" if is_scalar else reprlib.repr(value)
