"""colbert-ai's server route, which DSPy's ColBERTv2 client calls."""

import re
from collections.abc import Mapping
from math import exp
from typing import Any

from coordinator.web.bodies import distinct
from coordinator.web.context import HttpContext
from coordinator.web.routes import Route

PATH = "/api/search"
_NUMBER = re.compile("0|[1-9][0-9]{0,14}")  # up to 15 digits, which JavaScript holds exactly


def from_url(parameters: Mapping[str, str]) -> dict[str, Any]:
    """Other parameters are passed on too, so that a filter is refused rather than ignored."""
    given = distinct([(name, value) for name, value in parameters.items() if name != "timeout"])
    if _NUMBER.fullmatch(given.get("k", "")):
        given["k"] = int(given["k"])
    return given


def answer(search: Route, given: Any, context: HttpContext) -> dict[str, Any]:
    result = search.answer(given, context)
    hits = result["hits"]
    weights = [exp(hit["score"] - hits[0]["score"]) for hit in hits]
    total = sum(weights)
    for rank, (hit, weight) in enumerate(zip(hits, weights, strict=True), 1):
        hit.update(pid=_pid(hit["id"]), rank=rank, prob=weight / total)
        # DSPy puts `long_text` in its prompts, and copies `text` over it after a GET.
        hit["text"] = hit["long_text"] = (hit["passage"] or hit)["text"]
    notes = {name: result[name] for name in ("warnings", "missing_shards")}
    return {"query": given.get("query"), "topk": hits, **notes}


def _pid(identifier: str) -> int | str:
    """A numeric id becomes a number, since colbert-ai's users index their collections by pid."""
    return int(identifier) if _NUMBER.fullmatch(identifier) else identifier
