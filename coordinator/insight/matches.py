"""Splits a score into what each query vector adds, and finds the text behind each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from latefleet.explanations import Match
from latefleet.index.pooling import pooled_count

if TYPE_CHECKING:
    from latefleet.encoder.encoder import Encoder

Span = tuple[int, int] | None

_POOLING_SLACK = 2  # vectors; colbert-ai, whose indexes can be imported, rounds differently
_ALIKE = 0.75  # the least mean similarity of stored vectors to those of their own text
_COMPARED = 64  # of a document's vectors, to tell that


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
        spans = self.encoder.tokenizer.document_spans(text, self.truncate)
        if len(spans) != len(stored) or self.is_given:
            off_by = abs(pooled_count(len(spans), self.pool) - len(stored))
            if off_by > (_POOLING_SLACK if self.pool > 1 else 0):
                return [None] * len(best)
            [tokens] = self.encoder.encode_documents([text], self.truncate)
            if self.is_given and not _are_alike(tokens, stored):
                return [None] * len(best)
            best = _best_members(tokens, stored, query, best)
        return [spans[token] for token in best]


def find_matches(
    query: np.ndarray,
    query_tokens: Sequence[str],
    text: str,
    stored: np.ndarray,
    origin: Origin | None,
    factor: float = 1.0,
) -> list[Match]:
    """Their scores add up to MaxSim times `factor`. A document with no vectors has none."""
    if not len(stored):
        return []
    # Not by BLAS, whose threads go on spinning, and would halve the speed of the next encoding.
    similarities = np.einsum("qd,sd->qs", query, stored)
    best = similarities.argmax(axis=1)
    spans = origin.spans(text, stored, query, best) if origin else [None] * len(best)
    matches = []
    for token, score, row, span in zip(
        query_tokens, similarities.max(axis=1).tolist(), best.tolist(), spans, strict=True
    ):
        place = (text[span[0] : span[1]], *span) if span else ()
        matches.append(Match(token, score * factor, row, *place))
    return matches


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
        [
            (part @ stored.T).argmax(axis=1)
            for part in np.split(tokens, range(256, len(tokens), 256))
        ]
    )
    similarities = query @ tokens.T
    is_member = nearest == best[:, None]
    is_member[np.arange(len(best)), (stored[best] @ tokens.T).argmax(axis=1)] = True
    return np.where(is_member, similarities, -np.inf).argmax(axis=1)
