"""Splits a score into what each query vector adds, and finds the text behind each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from coordinator.search.call import Call
from latefleet.api.explanations import Match
from latefleet.codec.pooling import pooled_count

if TYPE_CHECKING:
    from latefleet.encoder.encoder import Encoder

Span = tuple[int, int] | None

_POOLING_SLACK = 2  # vectors; colbert-ai, whose indexes can be imported, rounds differently
_ALIKE = 0.75  # the least mean similarity of stored vectors to those of their own text
_COMPARED = 64  # how many of a document's vectors are compared for that
_SIMILARITIES = 2**22  # the most that are in memory at once
_MATCH_BYTES = 256  # about what one takes in memory


@dataclass(frozen=True, slots=True)
class Origin:
    """How an index makes a text into vectors."""

    encoder: "Encoder"
    truncate: int | None
    pool: int
    is_given: bool = False  # a caller gave the vectors, perhaps with some other text

    def spans(
        self, text: str, stored: np.ndarray, query: np.ndarray, best: np.ndarray
    ) -> list[Span]:
        """The characters behind `best`, which holds a row of `stored` for each query vector."""
        # Imported and older indexes also hold vectors for the tokens that the model cannot read.
        encoder, keeps = self.encoder, False
        spans = encoder.tokenizer.document_spans(text, self.truncate)
        if self._off_by(spans, stored):
            every = encoder.tokenizer.document_spans(text, self.truncate, keep_unreadable=True)
            if keeps := self._off_by(every, stored) < self._off_by(spans, stored):
                spans = every
        if len(spans) != len(stored) or self.is_given:
            if not spans or self._off_by(spans, stored) > (_POOLING_SLACK if self.pool > 1 else 0):
                return [None] * len(best)
            [tokens] = encoder.encode_documents([text], self.truncate, keep_unreadable=keeps)
            if self.is_given and not _are_alike(tokens, stored):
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


def find_matches(
    query: np.ndarray,
    query_tokens: Sequence[str],
    text: str,
    stored: np.ndarray,
    origin: Origin | None,
    factor: float,
    call: Call,
) -> list[Match]:
    """Their scores add up to MaxSim times `factor`. A document with no vectors has none."""
    if not len(stored):
        return []
    scores, best = best_matches(query, stored, call)
    spans = origin.spans(text, stored, query, best) if origin else [None] * len(best)
    matches = []
    for token, score, row, span in zip(
        query_tokens, scores.tolist(), best.tolist(), spans, strict=True
    ):
        place = (text[span[0] : span[1]], *span) if span else ()
        matches.append(Match(token, score * factor, row, *place))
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
