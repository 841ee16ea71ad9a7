"""Run by installed.py, where only latefleet-client is installed."""

import asyncio
import json
import pkgutil
import pydoc
import sys
from importlib import import_module

import latefleet


def read_everything(client):
    [vectors] = client.encode(["river water"])
    results = [
        client.search("river water", 3, filter={"n": {"lt": 40}}, explain=True),
        client.search(vectors, 3, fields=["passage"], trace=False),
        *client.search_batch(["upload", vectors], 2),
        client.rerank("river", ["p1", "long"]),
    ]
    answers = [
        *(each.hits for each in results),
        client.get(["7", "absent"]),
        client.why("river", "long", 1).reason,
        client.count(filter={"n": {"lt": 3}}),
        list(client.scan(filter={"n": {"lt": 3}})),
        client.status().documents,
    ]
    return [repr(each) for each in answers]


async def write_and_undo(target):
    async with latefleet.AsyncClient(target) as client:
        await client.upsert([{"id": "new", "text": "toll bridge", "metadata": {"new": 1}}])
        await client.update([{"id": "new", "metadata": {"new": 2}}])
        assert [hit.id for hit in (await client.search("toll", filter={"new": 2})).hits] == ["new"]
        assert (await client.delete(["new"])).existed == 1


if __name__ == "__main__":
    for module in pkgutil.walk_packages(latefleet.__path__, "latefleet."):
        if module.name not in ("latefleet.langchain", "latefleet.llama_index"):
            import_module(module.name)
    assert "AsyncClient" in pydoc.render_doc(latefleet)
    asyncio.run(write_and_undo(sys.argv[1]))
    with latefleet.Client(sys.argv[1]) as client:
        print(json.dumps(read_everything(client)))
