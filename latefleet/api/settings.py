"""The per-request search settings, and the limits of requests."""

from dataclasses import dataclass
from numbers import Integral, Real

from latefleet.api.errors import InvalidArgument

MAX_K = 100_000
MAX_QUERY_VECTORS = 8_192
MAX_QUERY_CHARACTERS = 100_000  # far past any model's tokens; refused before tokenizing
MAX_ANSWER_BYTES = 2**28  # of the text, metadata and vectors in it
MIN_EFFORT, MAX_EFFORT = 0.01, 100.0
MAX_SHARDS, MAX_REPLICAS = 1024, 64
MAX_CONCURRENT, MAX_QUEUED = 16, 240  # a coordinator's requests, unless it is told otherwise
_COUNT_LIMITS = {"k": MAX_K, "ncells": 2**24, "ndocs": 2**31 - 1, "max_vectors": 2**62}


@dataclass(frozen=True, slots=True)
class SearchSettings:
    """How deep one search goes. A setting left as None adapts to the query."""

    k: int = 10
    ncells: int | None = None  # cells opened per query vector
    centroid_threshold: float | None = None  # centroid scores below it count for nothing
    ndocs: int | None = None  # documents rescored
    max_vectors: int | None = None  # most vectors rescored; exceeded only to reach k hits
    effort: float | None = None  # scales every depth that adapts; 1 if left out
    exhaustive: bool = False
    allow_partial: bool = False  # answer without the shards that are unavailable

    def __post_init__(self) -> None:
        for name, limit in _COUNT_LIMITS.items():
            value = getattr(self, name)
            if value is not None or name == "k":
                check_count(name, value, limit)
        threshold = self.centroid_threshold
        if threshold is not None and not _is_within(threshold, -1, 1):
            raise InvalidArgument(f"centroid_threshold must be from -1 to 1, not {threshold!r}")
        if self.effort is not None and not _is_within(self.effort, MIN_EFFORT, MAX_EFFORT):
            raise InvalidArgument(
                f"effort must be from {MIN_EFFORT} to {MAX_EFFORT:g}, not {self.effort!r}"
            )
        for name in ("exhaustive", "allow_partial"):
            if (value := getattr(self, name)) not in (False, True):
                raise InvalidArgument(f"{name} must be True or False, not {value!r}")


def check_count(name: str, value: int, limit: int) -> None:
    is_whole = type(value) is int or isinstance(value, Integral)
    if not is_whole or not 1 <= value <= limit:
        raise InvalidArgument(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}")


def _is_within(value: float, low: float, high: float) -> bool:
    return isinstance(value, (float, Real)) and low <= value <= high
