"""Why a document scored as it did, and why a search did or did not return it."""

from dataclasses import dataclass
from typing import Any

FILTER, PROBE, PRUNE, SELECT, RANK = STAGES = ("filter", "probe", "prune", "select", "rank")


@dataclass(slots=True)
class Match:
    """One query vector's part of a hit's score."""

    query_token: str  # empty if the query was vectors
    score: float
    vector: int  # the index of the document's stored vector that matches it best
    token: str = ""  # text[start:end]
    start: int | None = None  # None for a special token, or if the text is not the vectors' source
    end: int | None = None


@dataclass(slots=True)
class Verdict:
    """The answer of `why`: whether a search returns a document, and if not, what lost it."""

    id: str
    lost_at: str | None  # one of STAGES, or None if the search returns the document
    score: float
    rank: int | None  # among the hits
    exhaustive_rank: int | None  # None if it ranks below the largest k allowed
    fix: dict[str, Any]  # the smallest change of the search's keywords that finds it
    reason: str  # the verdict as a sentence
    generation: int
