"""Parses --sweep, which tries one search setting at several values while the rest stay fixed."""

from dataclasses import dataclass, replace
from typing import Self

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import SearchSettings

_USUAL_VALUES: dict[str, tuple[float, ...]] = {  # for k=10
    "effort": (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0),
    "ndocs": (10, 20, 40, 80, 160, 320),
    "ncells": (1, 2, 4, 8, 16, 32, 64, 128),
    "centroid_threshold": (0.7, 0.6, 0.5, 0.4, 0.3, -1.0),
    "max_vectors": (1_000, 2_000, 4_000, 8_000, 16_000, 32_000),
}
_MOST_VALUES = 100


@dataclass(frozen=True, slots=True)
class Sweep:
    setting: str
    values: tuple[float, ...]

    @classmethod
    def parse(cls, text: str, k: int) -> Self:
        """`NAME`, or `NAME=VALUE,VALUE,...`"""
        name, has_values, listed = text.partition("=")
        name = name.strip().replace("-", "_")
        if (values := _USUAL_VALUES.get(name)) is None:
            raise InvalidArgument(f"--sweep takes one of {', '.join(_USUAL_VALUES)}, not {name!r}")
        if has_values:
            try:
                values = tuple(map(type(values[0]), listed.split(",")))
            except ValueError:
                example = ",".join(map(str, values[:3]))
                raise InvalidArgument(f"write --sweep {name}={example}, not {text!r}") from None
        elif name in ("ndocs", "max_vectors"):
            values = tuple(value * k // 10 for value in values)
        if len(values) > _MOST_VALUES:
            raise InvalidArgument(f"--sweep takes at most {_MOST_VALUES} values")
        for value in values:
            replace(SearchSettings(), **{name: value})  # type: ignore[arg-type]
        return cls(name, values)
