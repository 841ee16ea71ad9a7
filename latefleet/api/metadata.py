"""Looks up dotted paths in a document's metadata, and converts other types to JSON's."""

import datetime
import decimal
import json
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np


def values_at(value: Any, path: str) -> Iterator[Any]:
    """A key may itself hold dots, and a path goes through lists of objects."""
    if isinstance(value, list):
        yield from (found for item in value for found in values_at(item, path))
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key == path:
                yield inner
            elif path.startswith(f"{key}."):
                yield from values_at(inner, path[len(key) + 1 :])


def scalars_at(metadata: Any, path: str) -> Iterator[str | float]:
    """The texts, numbers and booleans that a filter compares: at a path, or in a list there."""
    for value in values_at(metadata, path):
        items = value if isinstance(value, list) else [value]
        yield from (item for item in items if isinstance(item, str | int | float))


def select_paths(value: Any, paths: Collection[str]) -> Any:
    """Keeps only what `values_at` finds at these paths, nested as it was."""
    if isinstance(value, list):
        return [kept for item in value if (kept := select_paths(item, paths))]
    selected = {}
    for key, inner in value.items() if isinstance(value, dict) else ():
        below = [path[len(key) + 1 :] for path in paths if path.startswith(f"{key}.")]
        if key in paths:
            selected[key] = inner
        elif below and (kept := select_paths(inner, below)):
            selected[key] = kept
    return selected


def paths_in(value: Any) -> Iterator[str]:
    """The paths to the innermost values, with repeats."""
    if isinstance(value, list):
        yield from (path for item in value for path in paths_in(item))
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from [f"{key}.{path}" for path in paths_in(inner)] or [key]


def plain(value: Any) -> Any:
    """Converts a date, decimal, UUID or NumPy value to a JSON type. Others are unchanged."""
    match value:
        case np.ndarray():
            return list(value) if value.ndim else plain(value[()])
        case np.datetime64():
            return None if np.isnat(value) else str(value)
        case np.floating():
            return float(str(value))  # float32's 0.1 would widen to 0.10000000149
        case np.generic() if not isinstance(value, np.timedelta64):
            return value.item()
        case datetime.date() | datetime.time():
            return value.isoformat() if value == value else None  # pandas' NaT is a date
        case decimal.Decimal() if value.is_finite():
            return int(value) if value.as_tuple().exponent == 0 else float(value)
        case uuid.UUID():
            return str(value)
    return value


def load_metadata(metadata_json: str) -> dict[str, Any]:
    return json.loads(metadata_json) if metadata_json else {}
