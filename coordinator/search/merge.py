"""Merges shards' answers to one query."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import repeat
from operator import itemgetter

from latefleet.api.filters import Filter, filter_warnings
from latefleet.api.results import ShardResult
from latefleet.api.settings import SearchSettings

Round = dict[int, ShardResult]  # one query's answers, by shard
Winner = tuple[str, float, int]  # id, score, shard


def merge(rounds: list[Round], k: int) -> list[Winner]:
    """The best `k` distinct documents: best first, ties by id."""
    entries: list[Winner] = []
    for answers in rounds:
        for shard, result in answers.items():
            entries += zip(result.ids, result.scores, repeat(shard))
    if len(rounds) > 1:
        entries = list({entry[0]: entry for entry in entries}.values())
    if len(rounds) > 1 or len(rounds[0]) > 1:
        entries.sort()
        entries.sort(key=itemgetter(1), reverse=True)  # stable, so ties stay in order of id
    return entries[:k]


def exhausted(
    answers: Round, winners: list[Winner], budgets: Mapping[int, SearchSettings]
) -> list[int]:
    """The shards all of whose hits are winners, so that their next best might be one too."""
    taken = Counter(map(itemgetter(2), winners))
    return [n for n, result in answers.items() if taken[n] >= min(len(result.ids), budgets[n].k)]


def merged_warnings(filter_: Filter, results: Iterable[ShardResult]) -> list[str]:
    """Warns of conditions that no shard's documents could meet, given a result from each."""
    types: dict[str, set[str]] = {name: set() for name in filter_.fields}
    known: set[str] = set()
    for result in results:
        known.update(result.known_fields)
        for name, found in (result.field_types or {}).items():
            types[name].update(found)
    return filter_warnings(filter_, types, known)


def has_estimates(rounds: list[Round]) -> bool:
    return any(result.margin is not None for answers in rounds for result in answers.values())


def finalists(rounds: list[Round], k: int) -> dict[int, list[str]]:
    """By shard, the ids of the best `k` estimates, a few more, and all close to the k-th.

    Estimates run low, so they are never cut against the exact scores that some shards give.
    """
    estimated = [{n: r for n, r in each.items() if r.margin is not None} for each in rounds]
    chosen: dict[int, dict[str, None]] = {}
    count = k + 1 + k // 10
    if leaders := merge(estimated, count):
        kth, last = leaders[:k][-1][1], leaders[-1][1]
        for shard, result in (pair for answers in estimated for pair in answers.items()):
            least = min(last, kth - (result.margin or 0.0))
            for id_, score in zip(result.ids, result.scores, strict=True):
                if score >= least:
                    chosen.setdefault(shard, {})[id_] = None
    for id_, _, shard in merge(rounds, count):
        chosen.setdefault(shard, {})[id_] = None
    return {shard: list(ids) for shard, ids in chosen.items()}
