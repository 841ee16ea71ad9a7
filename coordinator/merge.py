"""Merges shards' answers to one query."""

from collections import Counter
from itertools import repeat
from operator import itemgetter

from latefleet.results import ShardResult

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


def wholly_taken(answers: Round, winners: list[Winner]) -> list[int]:
    """The shards whose every hit is among the winners."""
    taken = Counter(map(itemgetter(2), winners))
    return [shard for shard, result in answers.items() if taken[shard] == len(result.ids)]
