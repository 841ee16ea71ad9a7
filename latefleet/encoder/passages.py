"""Where a long text is cut into passages, and the table that records them.

The table is int32 [passages, 3]: how many vectors each passage has, and where it starts and ends in
the text. The passages divide the document's vectors in order. With no rows, they are one passage.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from semantic_text_splitter import TextSplitter

from latefleet.codec.pooling import pool_vectors

NO_PASSAGES = np.empty((0, 3), np.int32)

_FIRST_LINE = re.compile(r"\s*[^\r\n]*")
# Line breaks after no full stop. Either a blank line follows, or a long line is being wrapped.
_OPEN_LINE_END = re.compile(
    r"(?<=[^\s.!?\u3002\uff01\uff1f])(?:(?P<blank>\r?\n\s*\n)|(?=[\r\n])(?<=[^\r\n]{40})\r?\n)"
)
_LOOKAHEAD = 32  # characters; whether a full stop ends a sentence depends on what follows


@dataclass(frozen=True, slots=True)
class PassageSizes:
    """In tokens, with the special ones and the title. docs/quality.md has the measurements."""

    whole: int  # a text up to this size is not cut
    passage: int
    overlap: int  # a passage repeats from half to all of this many tokens of the one before


SIZES = PassageSizes(whole=512, passage=256, overlap=64)


class EncodedDocument(NamedTuple):
    vectors: np.ndarray  # [vectors, dim]
    passages: np.ndarray

    def pooled(self, factor: int) -> "EncodedDocument":
        """Merges similar vectors, each only with others of its own passage."""
        parts = np.split(self.vectors, np.cumsum(self.passages[:-1, 0]))
        vectors = np.concatenate([pool_vectors(part, factor) for part in parts])
        return EncodedDocument(vectors, pooled_passages(self.passages, factor))


def pooled_passages(passages: np.ndarray, factor: int) -> np.ndarray:
    return np.column_stack((-(-passages[:, 0] // factor), passages[:, 1:]))


def title_tokens(text: str, starts: np.ndarray, room: int) -> int:
    """The length of the first line, which is a title unless it takes over a third of `room`."""
    line = _FIRST_LINE.match(text)
    assert line is not None
    tokens = int(np.searchsorted(starts, line.end(), "right"))
    return tokens if tokens <= room // 3 else 0


def cut_passages(
    text: str, starts: np.ndarray, title: int, room: int, overlap: int
) -> Iterator[tuple[int, int]]:
    """Ranges of tokens that cover the text. With the title, each has at most `room` tokens.

    `starts` is where each token starts in the text. The first range has the title within it.
    """
    room -= title
    overlap = min(overlap, room // 3)
    first, body = 0, title
    while len(starts) - body > room:
        # Every passage but the last is at least half full, and the last a quarter.
        latest = min(body + room, len(starts) - max(1, room // 4))
        stop = _best_break(text, starts, body + max(1, room // 2), latest)
        yield first, stop
        first = body = _best_break(text, starts, stop - overlap, stop - overlap // 2)
    yield first, len(starts)


def _best_break(text: str, starts: np.ndarray, earliest: int, latest: int) -> int:
    """The last token in that range that starts a paragraph, or else a sentence, or else a word.

    The library sees only that range, and counts characters. So the text is tokenised once, and the
    time is linear whatever it holds.
    """
    low, high = starts[[earliest, latest]].tolist()
    if low == high:
        return latest
    piece = _weaken_open_lines(text, low, high + _LOOKAHEAD)
    first_chunk = TextSplitter(high - low, trim=False).chunks(piece)[0]
    return int(np.searchsorted(starts, low + len(first_chunk)))


def _weaken_open_lines(text: str, start: int, end: int) -> str:
    """`text[start:end]`, where a heading's end counts as only a line end, and a wrap as a space."""

    def weaker(found: re.Match[str]) -> str:
        return ("\n" if found["blank"] else "").ljust(len(found[0]))

    context = min(start, 40)
    return _OPEN_LINE_END.sub(weaker, text[start - context : end])[context:]
