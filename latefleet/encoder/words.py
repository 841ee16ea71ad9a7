"""Tokenises many texts quickly, by remembering the tokens of each word."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

MOST_REMEMBERED = 2**22  # characters, which take about 60 MB


class Tokens(NamedTuple):
    ids: np.ndarray  # int32 [tokens]
    offsets: Callable[[], np.ndarray]  # int [tokens, 2], in characters; most texts need none

    @classmethod
    def of(cls, encoding: tokenizers.Encoding) -> "Tokens":
        def offsets() -> np.ndarray:
            flat = chain.from_iterable(encoding.offsets)
            return np.fromiter(flat, np.int64, 2 * len(encoding)).reshape(-1, 2)

        return cls(np.array(encoding.ids, np.int32), offsets)


def splits_at_spaces(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether a word's tokens are the same wherever it stands, as in BERT's tokenizer."""
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.model, models.WordPiece)
        and all(token.special for token in added)  # which are read as ordinary text
    )


class _Numbers(dict[str, int]):
    """Numbers each word when it is first looked up."""

    def __init__(self) -> None:
        self.new: list[str] = []

    def __missing__(self, word: str) -> int:
        self.new.append(word)
        number = self[word] = len(self)
        return number


class WordCache:
    """Gives what a tokenizer that `splits_at_spaces` would, but asks it only about new words."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._clear()

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        with self._lock:
            if self._characters > MOST_REMEMBERED:
                self._clear()
            # A word is whatever lies between two spaces, even if that is nothing.
            words = (text.replace("\n", " ").split(" ") for text in texts)
            numbered = [np.fromiter(map(self._numbers.__getitem__, each), int) for each in words]
            self._learn()
            known = self._words, self._tokens
        numbers = np.concatenate([np.empty(0, int), *numbered])
        firsts, counts, _ = known[0][numbers].T
        ids = known[1][_ranges(firsts, counts), 0]
        bounds = _bounds(counts)[_bounds(list(map(len, numbered)))].tolist()
        return [
            Tokens(ids[start:stop], partial(_offsets, *known, each))
            for (start, stop), each in zip(pairwise(bounds), numbered, strict=True)
        ]

    def _clear(self) -> None:
        self._numbers, self._characters = _Numbers(), 0
        self._words = np.empty((0, 3), np.int32)  # the first token, the tokens, the characters
        self._tokens = np.empty((0, 3), np.int32)  # the id, and the start and end in its word

    def _learn(self) -> None:
        new = self._numbers.new
        sizes = np.fromiter(map(len, new), int, len(new)) + 1  # with a space
        found = Tokens.of(self._tokenizer.encode(" ".join(new), add_special_tokens=False))
        starts, offsets = _bounds(sizes), found.offsets()
        owners = starts.searchsorted(offsets[:, 0], "right") - 1
        counts = np.bincount(owners, minlength=len(new))
        words = np.column_stack((len(self._tokens) + _bounds(counts)[:-1], counts, sizes))
        tokens = np.column_stack((found.ids, offsets - starts[owners, None]))
        self._words = np.concatenate((self._words, words), dtype=np.int32)
        self._tokens = np.concatenate((self._tokens, tokens), dtype=np.int32)
        self._characters += int(starts[-1])
        new.clear()


def _offsets(words: np.ndarray, tokens: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    firsts, counts, sizes = words[numbers].T
    return tokens[_ranges(firsts, counts), 1:] + _bounds(sizes)[:-1].repeat(counts)[:, None]


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers from each first, `count` of them, end to end."""
    bounds = _bounds(counts)
    return (firsts - bounds[:-1]).repeat(counts) + np.arange(bounds[-1])


def _bounds(counts: np.ndarray | list[int]) -> np.ndarray:
    return np.cumulative_sum(counts, dtype=np.int64, include_initial=True)
