"""Splits a score into what each query vector adds, and finds the text behind each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from coordinator.search.call import Call
from latefleet.api.explanations import Match
from latefleet.api.results import Passage
from latefleet.codec.pooling import pooled_count

if TYPE_CHECKING:
    from latefleet.encoder.encoder import Encoder

Span = tuple[int, int] | None

_POOLING_SLACK = 2  # vectors; colbert-ai, whose indexes can be imported, rounds differently
_ALIKE = 0.75  # the least mean similarity of stored vectors to those of their own text
_COMPARED = 64  # how many of a document's vectors are compared for that
_SIMILARITIES = 2**22  # the most that are in memory at once
_MATCH_BYTES = 256  # about what one takes in memory


class Encoded(NamedTuple):
    """A document, or one passage of it."""

    text: str  # the whole document's
    vectors: np.ndarray
    passages: np.ndarray  # the rows of the document's table for those vectors; none if it is uncut
    is_given: bool = False  # a caller gave the vectors, perhaps with some other text


@dataclass(frozen=True, slots=True)
class Origin:
    """How an index makes a text into vectors."""

    encoder: "Encoder"
    truncate: int | None
    pool: int

    def spans(self, document: Encoded, query: np.ndarray, best: np.ndarray) -> list[Span]:
        """The characters behind `best`, which holds a row of the vectors for each query vector."""
        (text, stored, passages, is_given), tokenizer = document, self.encoder.tokenizer
        spans_of = partial(tokenizer.document_spans, text, self.truncate, passages=passages)
        # Imported and older indexes also hold vectors for the tokens that the model cannot read.
        spans, keeps = spans_of(), False
        if self._off_by(spans, stored):
            every = spans_of(keep_unreadable=True)
            if keeps := self._off_by(every, stored) < self._off_by(spans, stored):
                spans = every
        if len(spans) != len(stored) or is_given:
            if not spans or self._off_by(spans, stored) > (_POOLING_SLACK if self.pool > 1 else 0):
                return [None] * len(best)
            cut = tokenizer.split(text, self.truncate, keep_unreadable=keeps, passages=passages)
            tokens = np.concatenate(self.encoder.encode_windows(cut.windows))
            if is_given and not _are_alike(tokens, stored):
                return [None] * len(best)
            best = _best_members(tokens, stored, query, best)
        return [spans[token] for token in best]

    def _off_by(self, spans: list[Span], stored: np.ndarray) -> int:
        return abs(pooled_count(len(spans), self.pool) - len(stored))


def matches_size(hits: int, query_vectors: int) -> int:
    """The bytes that matches count for, towards the limit on an answer."""
    return hits * query_vectors * _MATCH_BYTES


def best_matches(
    query: np.ndarray, stored: np.ndarray, call: Call
) -> tuple[np.ndarray, np.ndarray]:
    """For each query vector, its greatest similarity and the row of `stored` that has it."""
    scores, rows = [], []
    for part in _parts(len(query), len(stored)):
        call.check_cancelled()
        # Not by BLAS, whose threads go on spinning, and would halve the speed of the next encoding.
        similarities = np.einsum("qd,sd->qs", query[part], stored)
        scores.append(similarities.max(axis=1))
        rows.append(similarities.argmax(axis=1))
    return np.concatenate(scores), np.concatenate(rows)


def best_passage(
    query: np.ndarray, document: Encoded, known: Passage | None, call: Call
) -> tuple[int, Encoded]:
    """The passage that gives a document its score, and the index of its first vector.

    A hit's `known` passage decides, so that both agree where two passages score the same.
    """
    table = document.passages
    if not len(table):
        return 0, document
    bounds = list(accumulate(table[:, 0].tolist(), initial=0))
    if known:
        at = table[:, 1].tolist().index(known.start)
    else:
        parts = (document.vectors[start:stop] for start, stop in pairwise(bounds))
        at = int(np.argmax([best_matches(query, part, call)[0].sum() for part in parts]))
    vectors = document.vectors[bounds[at] : bounds[at + 1]]
    return bounds[at], document._replace(vectors=vectors, passages=table[at : at + 1])


def find_matches(
    query: np.ndarray,
    query_tokens: Sequence[str],
    passage: Encoded,
    first: int,
    origin: Origin | None,
    factor: float,
    call: Call,
) -> list[Match]:
    """Their scores add up to MaxSim times `factor`. `first` is the index of the first vector."""
    scores, best = best_matches(query, passage.vectors, call)
    spans = origin.spans(passage, query, best) if origin else [None] * len(best)
    matches = []
    for token, score, row, span in zip(
        query_tokens, scores.tolist(), best.tolist(), spans, strict=True
    ):
        place = (passage.text[span[0] : span[1]], *span) if span else ()
        matches.append(Match(token, score * factor, first + row, *place))
    return matches


def _parts(rows: int, columns: int) -> list[slice]:
    """Cuts the rows of a table of similarities, which could be too large to hold whole."""
    step = max(1, _SIMILARITIES // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _are_alike(tokens: np.ndarray, stored: np.ndarray) -> bool:
    sample = stored[:: 1 + len(stored) // _COMPARED]
    return bool((sample @ tokens.T).max(axis=1).mean() >= _ALIKE)


def _best_members(
    tokens: np.ndarray, stored: np.ndarray, query: np.ndarray, best: np.ndarray
) -> np.ndarray:
    """Of the tokens that each of `best` stands for, the one most like its query vector.

    A token counts for the stored vector nearest to it. Clustering the tokens again would number
    the vectors differently if the index was imported, or encoded on another device.
    """
    nearest = np.concatenate(
        [(tokens[part] @ stored.T).argmax(axis=1) for part in _parts(len(tokens), len(stored))]
    )
    members = []
    for part in _parts(len(query), len(tokens)):
        is_member = nearest == best[part, None]
        is_member[np.arange(len(is_member)), (stored[best[part]] @ tokens.T).argmax(axis=1)] = True
        members.append(np.where(is_member, query[part] @ tokens.T, -np.inf).argmax(axis=1))
    return np.concatenate(members)
