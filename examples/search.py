"""Searches a running cluster: python examples/search.py HOST:PORT QUERY..."""

import asyncio
import sys

from latefleet import AsyncClient, Client


def search_once(address: str, query: str) -> None:
    with Client(address) as client:
        result = client.search(query, k=3)
    for hit in result.hits:
        print(f"{hit.score:6.2f}  {hit.id!r}  {hit.text[:70]!r}")
    print(f"rescored {result.trace.rescored_docs} documents in {result.trace.latency_ms:.1f} ms")


async def search_together(address: str, queries: list[str]) -> None:
    """Queries that are in flight together are encoded in one batch."""
    async with AsyncClient(address) as client:
        results = await asyncio.gather(*(client.search(query, k=1) for query in queries))
    for query, result in zip(queries, results, strict=True):
        print(f"{query!r} finds {[hit.id for hit in result.hits]}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    search_once(sys.argv[1], sys.argv[2])
    asyncio.run(search_together(sys.argv[1], sys.argv[2:]))
