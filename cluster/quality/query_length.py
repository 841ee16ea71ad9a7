"""Measures the time saved and the recall lost by truncating queries."""

from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Any

from coordinator.diagnostics.measures import share_kept
from latefleet.api.requests import Query
from latefleet.api.results import SearchResult

_LENGTHS = (32, 24, 16)
_MOST_QUERIES = 100


def compare_lengths(
    search: Callable[..., SearchResult], queries: Sequence[Query], truths: Sequence[list[str]]
) -> list[dict[str, Any]]:
    """A row for whole queries, and one for each shorter limit. Query vectors give no rows.

    Recall is against `truths`, the exhaustive hits of the whole queries.
    """
    if not isinstance(queries[0], str):
        return []
    runs: dict[int | None, list[SearchResult]] = {length: [] for length in (None, *_LENGTHS)}
    for query in queries[:_MOST_QUERIES]:
        for length, results in runs.items():  # interleaved, so background load slows all alike
            results.append(search(query, query_maxlen=length))
    longest = max(result.trace.query_tokens for result in runs[None])
    return [
        {
            "query_maxlen": length,
            "recall": fmean(
                share_kept((hit.id for hit in result.hits), best)
                for result, best in zip(results, truths, strict=False)
            ),
            "encode_ms": median(result.trace.stages["encode_query"] for result in results),
            "p50_ms": median(result.trace.latency_ms for result in results),
        }
        for length, results in runs.items()
        if (length or 0) < longest
    ]
