"""Times scans, counts, pages and groups on an index, in process or on a running cluster.

Queries are the first vectors of stored documents, unless --queries names a file of them.
A page "in order" follows the pages before it, and one "alone" is asked for with nothing cached.
A running cluster remembers pages, so write to it or give other queries before a second run.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from cluster.cli.target import open_target
from cluster.cli.terminal import print_table


def scan_rate(api: Any, most: int, **options: Any) -> int:
    started = perf_counter()
    count = sum(1 for _ in islice(api.scan(keep_seconds=0, **options), most))
    return round(count / (perf_counter() - started))


def median_ms(calls: dict[str, Callable[[Any], object]], queries: list[Any]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for query in queries:  # the first one's times are left out
        for name, call in calls.items():
            started = perf_counter()
            call(query)
            times[name].append(1e3 * (perf_counter() - started))
    return {name: median(each[1:]) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="an index, or a cluster's HOST:PORT")
    parser.add_argument("--filter", type=json.loads, help="to count and search with")
    parser.add_argument("--group-by", action="append", default=[], metavar="FIELD")
    parser.add_argument("--queries", help="an .npz file whose `q` is [queries, tokens, dim]")
    parser.add_argument("--count", type=int, default=50, help="of queries")
    parser.add_argument("--scan", type=int, default=1_000_000, help="the most documents to scan")
    given = parser.parse_args()
    api: Any = open_target(given.target, {})
    if given.queries:
        queries = list(np.load(given.queries)["q"].astype(np.float32))
    else:
        first = api.scan(vectors=True, keep_seconds=0)
        queries = [each.vectors[:32] for each in islice(first, given.count) if len(each.vectors)]

    calls: dict[str, Callable[[Any], object]] = {
        # Otherwise the first call to reach a document would pay for all that follow.
        "warm-up": lambda query: api.search(query, 500),
        "search": lambda query: api.search(query),
        "count": lambda query: api.count(),
    }
    against = {"count": "search"}
    if given.filter:
        calls["filtered search"] = lambda query: api.search(query, filter=given.filter)
        calls["filtered count"] = lambda query: api.count(given.filter)
        against["filtered count"] = "filtered search"
    for page in (2, 3, 5, 6, 10, 11, 20, 21):  # a tier ends after pages 2, 5, 10 and 20
        calls[plain := f"k={10 * page}"] = partial(api.search, k=10 * page)
        for name, use_cache in ((f"page {page} in order", True), (f"page {page} alone", False)):
            calls[name] = partial(api.search, offset=10 * page - 10, use_cache=use_cache)
            against[name] = plain
    for field in given.group_by:
        calls[name := f"group by {field}"] = lambda query, by=field: api.search(query, group_by=by)
        against[name] = "search"
    ms = median_ms(calls, queries[: given.count])
    rows = [
        (name, ms[name], plain, ms[plain], ms[name] / ms[plain]) for name, plain in against.items()
    ]
    print_table([("call", "p50 ms", "against", "p50 ms", "ratio"), *rows])
    print(f"\n{api.count():,} documents")
    if given.scan:
        print(f"scan: {scan_rate(api, given.scan):,} a second")
        print(f"scan of metadata: {scan_rate(api, given.scan, fields=['metadata']):,} a second")


if __name__ == "__main__":
    main()
