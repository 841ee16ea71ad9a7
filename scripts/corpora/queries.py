"""Kinds of query that are made by rule from other text."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable

Queries = dict[str, dict[str, int]]  # for each query's text, its judged documents and their grades

_RARE = 3  # a rare word is in at most this many documents
_WORD = re.compile(r"\b[a-z]{6,16}\b")


def rare_words(documents: Iterable[tuple[str, str]]) -> Queries:
    """Words that few documents have, with those documents as the answers."""
    holders: dict[str, list[str]] = defaultdict(list)
    for id_, text in documents:
        for word in dict.fromkeys(_WORD.findall(text.lower())):
            if len(holders[word]) <= _RARE:
                holders[word].append(id_)
    return {word: dict.fromkeys(ids, 1) for word, ids in holders.items() if len(ids) <= _RARE}


def misspelled(queries: Queries, rng: random.Random) -> Queries:
    """One inner letter of each long word is dropped, doubled, or swapped with the next."""

    def slip(found: re.Match[str]) -> str:
        at = rng.randrange(1, len(word := found[0]) - 2)
        this, following = word[at : at + 2]
        typed = rng.choice([following, this + this + following, following + this])
        return word[:at] + typed + word[at + 2 :]

    slipped = {_WORD.sub(slip, text): answers for text, answers in queries.items()}
    return {text: answers for text, answers in slipped.items() if text not in queries}
