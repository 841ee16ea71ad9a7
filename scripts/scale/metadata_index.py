"""Times the metadata index alone, on synthetic documents: a tenant, tags, a timestamp and a URL."""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import typer

from latefleet.api.filters import parse_filter
from latefleet.index.metadata.indexing import index_metadata
from latefleet.index.metadata.matching import MetadataIndex, warm

TENANTS, DAY, DAYS = 5000, 86_400, 2190
START = np.datetime64("2020-01-01T00:00:00")
chance = np.random.default_rng(0)


def url(number: int) -> str:
    return f"https://example.com/{number * 7919 % 1000}/page/{number}"


def synthetic_columns(documents: int) -> dict[str, np.ndarray]:
    stored, offsets = bytearray(), np.zeros(documents + 1, np.int64)
    for start in range(0, documents, 100_000):
        count = min(100_000, documents - start)
        rows = zip(
            chance.integers(TENANTS, size=count).tolist(),
            (chance.zipf(1.3, (count, 3)) % 500).tolist(),
            np.datetime_as_string(START + chance.integers(DAYS * DAY, size=count)).tolist(),
            strict=True,
        )
        for n, (tenant, (a, b, c), at) in enumerate(rows, start):
            tags = f'["g{a}","g{b}","g{c}"]'
            stored += (
                f'{{"tenant":"t{tenant}","tags":{tags},"at":"{at}Z","url":"{url(n)}"}}'.encode()
            )
            offsets[n + 1] = len(stored)
    return {"metadata": np.frombuffer(stored, np.uint8), "metadata_offsets": offsets}


def tenant() -> dict[str, Any]:
    return {"tenant": f"t{chance.integers(TENANTS)}"}


def period(days: int) -> dict[str, Any]:
    start = START + chance.integers((DAYS - days) * DAY)
    return {"at": {"gte": f"{start}Z", "lt": f"{start + days * DAY}Z"}}


def main(documents: int = 1_000_000, repeats: int = 100) -> None:
    columns = synthetic_columns(documents)
    warm()
    started = time.perf_counter()
    arrays = index_metadata(columns)
    seconds, size = time.perf_counter() - started, sum(each.nbytes for each in arrays.values())
    print(f"indexing: {seconds / documents * 1e6:.1f} µs and {size // documents} bytes a document")

    def some(count: int) -> list[int]:
        return chance.integers(count, size=1000).tolist()

    filters: dict[str, Callable[[], dict[str, Any]]] = {
        "a tenant": tenant,
        "a day": lambda: period(1),
        "half of all time": lambda: period(DAYS // 2),
        "a tenant in half of all time": lambda: tenant() | period(DAYS // 2),
        "1,000 URLs": lambda: {"url": {"in": list(map(url, some(documents)))}},
        "1,000 tenants": lambda: {"tenant": {"in": [f"t{n}" for n in some(TENANTS)]}},
    }
    index = MetadataIndex(columns | arrays)
    for name, make in filters.items():
        times = []
        for _ in range(repeats):
            text, started = json.dumps(make()), time.perf_counter()
            index.mark(
                parse_filter(text), 0, documents, np.zeros(documents // 64 + 1, np.uint64), 0
            )
            times.append((time.perf_counter() - started) * 1e3)
        print(f"{name}: {times[0]:.2f} ms at first, then a median of {np.median(times):.2f} ms")


if __name__ == "__main__":
    typer.run(main)
