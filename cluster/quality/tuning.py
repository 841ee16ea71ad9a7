"""Finds the cheapest settings that reach a recall, and checks them on queries held back."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, inf, sqrt
from statistics import NormalDist, fmean, pvariance
from typing import Any, TypeVar

from coordinator.diagnostics.measures import cost, share_kept
from coordinator.diagnostics.parameter_search import counts, efforts, first_enough
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import Query
from latefleet.api.results import SearchResult

Settings = dict[str, Any]
SearchBatch = Callable[..., list[SearchResult]]  # takes queries, and settings as keywords
QueryWithTruth = tuple[Query, list[str]]  # a query, and the ids that exhaustive search gives
Item = TypeVar("Item")

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf(CONFIDENCE)
_HELD_BACK = 1 / 3
_STEPS = 4  # values tried for each doubling of a setting
_THRESHOLDS = (0.5, 0.45, 0.4)  # PLAID's
# With fewer cells, pruning examines more candidates. That takes time that `cost` does not count.
_MIN_CELLS = 8
_MAX_CELLS = 1024
_MAX_NDOCS = 100  # times k


@dataclass(frozen=True, slots=True)
class Trial:
    settings: Settings
    recall: float
    lower_bound: float
    cost: float  # for a query
    bytes_read: float


@dataclass(frozen=True, slots=True)
class Tuned:
    reached: bool
    best: Trial  # the cheapest that reached the recall, or else the one that came closest
    held_back: Trial
    trials: list[Trial]  # in the order tried


def lower_bound(shares: Sequence[float], k: int) -> float:
    """Wilson's lower confidence bound on mean recall, given each query's recall at `k`.

    A hard query loses several hits at once, so hits are not independent. The number of trials is
    therefore lowered to the number that would give the observed variance.
    """
    mean, variance = fmean(shares), pvariance(shares)
    trials = len(shares) * (min(k, mean * (1 - mean) / variance) if variance else k)
    spread = _Z * sqrt(mean * (1 - mean) / trials + (_Z / (2 * trials)) ** 2)
    return (mean + _Z**2 / (2 * trials) - spread) / (1 + _Z**2 / trials)


def fewest_queries(recall: float, k: int) -> int:
    """The fewest queries whose lower bound can reach `recall`, even with no hit lost."""
    return ceil(_Z**2 * recall / (1 - recall) / k)


def split(queries: Sequence[Item], recall: float, k: int) -> tuple[list[Item], list[Item]]:
    """Splits queries into those to tune on and those to hold back. Refuses too few."""
    if not 0 < recall < 1:
        raise InvalidArgument(
            f"--recall must be above 0 and below 1, such as 0.95, not {recall:g}; only an "
            "exhaustive search is sure to lose nothing"
        )
    needed = ceil(fewest_queries(recall, k) / (1 - _HELD_BACK))
    if len(queries) < needed:
        raise InvalidArgument(
            f"a recall of {recall:g} is out of reach: it takes at least {needed:,} distinct "
            f"queries to show it, and there are {len(queries):,}; give more, or lower --recall"
        )
    shuffled = random.Random(0).sample(queries, len(queries))
    held = max(1, int(len(queries) * _HELD_BACK))
    return shuffled[held:], shuffled[:held]


def measure(search: SearchBatch, examples: Sequence[QueryWithTruth], settings: Settings) -> Trial:
    results = search([query for query, _ in examples], **settings)
    shares = [
        share_kept((hit.id for hit in result.hits), best)
        for result, (_, best) in zip(results, examples, strict=True)
    ]
    return Trial(
        settings,
        fmean(shares),
        lower_bound(shares, max(1, *(len(best) for _, best in examples))),
        fmean(cost(result.trace) for result in results),
        fmean(result.trace.bytes_read for result in results),
    )


def tune(
    run: Callable[[Settings], Trial],
    check: Callable[[Settings], Trial],
    recall: float,
    k: int,
) -> Tuned:
    """`run` measures settings on the queries to tune on, and `check` on those held back."""
    search = _ParameterSearch(run, k, recall)
    while best := search.cheapest():
        held_back = check(best.settings)
        if held_back.recall >= recall:
            return Tuned(True, best, held_back, search.trials)
        search.exclude(best)
    closest = max(search.trials, key=lambda trial: (trial.lower_bound, trial.cost))
    return Tuned(False, closest, check(closest.settings), search.trials)


class _ParameterSearch:
    def __init__(self, run: Callable[[Settings], Trial], k: int, recall: float) -> None:
        self._run, self._k = run, k
        self._least_recall, self._least_cost = recall, 0.0
        self.trials: list[Trial] = []

    def cheapest(self) -> Trial | None:
        """Tunes `ndocs`, the threshold and `ncells` in turn, and then `effort` alone."""
        ndocs = counts(self._k, _MAX_NDOCS * self._k, _STEPS)
        settings = self._increase({}, "ndocs", ndocs)
        cut = [self._try({**settings, "centroid_threshold": value}) for value in _THRESHOLDS]
        if best := self._best([self._try(settings), *cut]):
            settings = best.settings
        settings = self._increase(settings, "ncells", counts(_MIN_CELLS, _MAX_CELLS, _STEPS))
        self._increase(settings, "ndocs", ndocs)  # more cells may need fewer documents
        self._increase({}, "effort", efforts(1 / 16, _STEPS))
        return self._best(self.trials)

    def exclude(self, failed: Trial) -> None:
        """After settings fail on held-back queries, accepts only costlier ones as good."""
        self._least_recall, self._least_cost = failed.lower_bound, 1.05 * failed.cost

    def _increase(self, settings: Settings, name: str, values: Sequence[float]) -> Settings:
        """Raises a setting until it reaches the recall, or costs too much to win."""
        budget = best.cost if (best := self._best(self.trials)) else inf

        def is_enough(value: float) -> bool:
            trial = self._try({**settings, name: value})
            return self._reaches(trial) or trial.cost > 1.5 * budget

        return {**settings, name: first_enough(values, is_enough, _STEPS) or values[-1]}

    def _try(self, settings: Settings) -> Trial:
        if not (known := [trial for trial in self.trials if trial.settings == settings]):
            self.trials.append(self._run(settings))
        return (known or self.trials)[-1]

    def _reaches(self, trial: Trial) -> bool:
        return trial.lower_bound >= self._least_recall and trial.cost >= self._least_cost

    def _best(self, trials: list[Trial]) -> Trial | None:
        """The cheapest that reaches the recall. Each fixed setting must save 2%, to beat noise."""
        reaching = filter(self._reaches, trials)
        return min(reaching, key=lambda t: t.cost * 1.02 ** len(t.settings), default=None)
