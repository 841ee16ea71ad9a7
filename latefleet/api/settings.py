"""The per-request search settings, how a search option is declared, and the limits of requests."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, get_args

from latefleet.api.errors import InvalidArgument

NBITS = (1, 2, 4)  # of a residual in each dimension; the kernels need a divisor of 8
MAX_K = 100_000
MAX_QUERY_VECTORS = 8_192
MAX_QUERY_CHARACTERS = 100_000  # far past any model's tokens; refused before tokenizing
MAX_ANSWER_BYTES = 2**28  # counts an answer's text, metadata and vectors
MIN_EFFORT, MAX_EFFORT = 0.01, 100.0
MAX_SHARDS, MAX_REPLICAS = 1024, 64
MAX_CONCURRENT, MAX_QUEUED = 64, 192  # a coordinator's default limits on requests


class SearchOption(NamedTuple):
    """Marks a field of `SearchSettings` or `SearchSpec` as a search option.

    The field gives the option's name, type and default. The Python keywords, the conversion to
    and from the proto's field of the same name, and the command-line flags all follow from it.
    """

    help: str
    check: Callable[[str, Any], Any]  # takes the name and a value; returns the value to keep
    rerank: bool = False  # whether a rerank takes the option too
    commands: tuple[str, ...] = ("search", "why", "eval", "rerank")  # that have a flag for it
    accepts: str = ""  # the type that callers pass, where `check` converts it to the field's


def declared_options(record: type) -> dict[str, tuple[Any, SearchOption]]:
    """Returns the type and the SearchOption of each field that has one, by the field's name."""
    hints = record.__annotations__.items()
    return {name: get_args(hint) for name, hint in hints if hasattr(hint, "__metadata__")}


def check_count(name: str, value: int, limit: int) -> int:
    is_whole = type(value) is int or isinstance(value, Integral)
    if not is_whole or not 1 <= value <= limit:
        raise InvalidArgument(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}")
    return int(value)


def check_number(name: str, value: float, low: float, high: float) -> float:
    if not (isinstance(value, (float, Real)) and low <= value <= high):
        raise InvalidArgument(f"{name} must be from {low:g} to {high:g}, not {value!r}")
    return value


def check_flag(name: str, value: bool) -> bool:
    if value not in (False, True):
        raise InvalidArgument(f"{name} must be True or False, not {value!r}")
    return bool(value)


@dataclass(frozen=True, slots=True)
class SearchSettings:
    """The options that shards are sent. A setting left as None adapts to the query."""

    k: int = 10
    ncells: Annotated[
        int | None,
        SearchOption("Cells opened for each query vector.", partial(check_count, limit=2**24)),
    ] = None
    centroid_threshold: Annotated[
        float | None,
        SearchOption(
            "Centroid scores below it count for nothing in the prune.",
            partial(check_number, low=-1, high=1),
        ),
    ] = None
    ndocs: Annotated[
        int | None,
        SearchOption("Documents rescored, over all shards.", partial(check_count, limit=2**31 - 1)),
    ] = None
    max_vectors: Annotated[  # a search exceeds it only to reach k hits
        int | None,
        SearchOption(
            "The most vectors rescored, over all shards.", partial(check_count, limit=2**62)
        ),
    ] = None
    effort: Annotated[
        float | None,
        SearchOption(
            "Scales every depth that is left to adapt.",
            partial(check_number, low=MIN_EFFORT, high=MAX_EFFORT),
        ),
    ] = None
    exhaustive: Annotated[
        bool, SearchOption("Score every document.", check_flag, commands=("search",))
    ] = False
    allow_partial: Annotated[
        bool,
        SearchOption(
            "Answer without the shards that are unavailable.", check_flag, commands=("search",)
        ),
    ] = False

    def __post_init__(self) -> None:
        check_count("k", self.k, MAX_K)
        for name, default, check in _CHECKS:
            if (value := getattr(self, name)) is not default:
                check(name, value)


SETTING_DEFAULTS = {each.name: each.default for each in fields(SearchSettings) if each.name != "k"}
_CHECKS = [
    (name, SETTING_DEFAULTS[name], option.check)
    for name, (_, option) in declared_options(SearchSettings).items()
]
