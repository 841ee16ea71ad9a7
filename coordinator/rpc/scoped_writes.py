"""Keeps a scoped token from writing into another tenant's scope as well as its own.

A filter passes a list if any item passes. So a document whose tenant is ["acme", "other"] is within
the scope {"tenant": "acme"}, and would also appear in the other tenant's searches.
"""

from collections.abc import Hashable, Iterable

from latefleet.api.errors import PermissionDenied
from latefleet.api.filters import AnyOf, Condition, Filter, Joined
from latefleet.api.literals import read_period
from latefleet.api.metadata import scalars_at
from latefleet.api.results import Document


def check_values(scope: Filter, written: Iterable[Document]) -> None:
    """Where the scope lists a field's values, documents and patches may hold no others there."""
    listed = _listed_values(scope.condition)
    for document in written:
        for field, allowed in listed.items():
            for value in scalars_at(document.metadata, field):
                if (
                    _key((read_period(value) if isinstance(value, str) else None) or value)
                    not in allowed
                ):
                    raise PermissionDenied(
                        f"document {document.id!r:.60} has {value!r:.60} in {field!r:.60}, which "
                        "is outside this token's scope"
                    )


def _listed_values(condition: Condition) -> dict[str, set[Hashable]]:
    """For each field in which a document must have one of some values to pass, those values."""
    if isinstance(condition, AnyOf) and not condition.expects_list:
        values = (value for alike in condition.by_type.values() for value in alike)
        return {condition.field: set(map(_key, values))}
    if not isinstance(condition, Joined):
        return {}
    parts = [_listed_values(part) for part in condition.parts]
    fields = (set.union if condition.needs_all else set.intersection)(*map(set, parts))
    return {name: set().union(*(part.get(name, ()) for part in parts)) for name in fields}


def _key(value: Hashable) -> Hashable:
    return isinstance(value, bool), value  # true and 1 are equal to Python
