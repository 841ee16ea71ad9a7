"""Latency and recall of one engine at each of its settings."""

import importlib
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from .engines import OURS, module_of
from .timing import load_queries, load_truth, recall, time_calls

_RECALL_CPU_SECONDS = 8  # a peer's untimed queries stop here, once there are enough
_ENOUGH_QUERIES = {10: 30, 100: 15, 1000: 5}  # a longer list steadies recall sooner


def sweep(
    name: str, index: str, model: str, ids: str | None, cases: list[dict], seconds: float
) -> list[dict[str, Any]]:
    """A case has a query set's name and files, and k. `ids` is a JSON file of document ids.

    Latency is always measured afresh, for `seconds` a setting. A slow peer answers few queries in
    that time, so its recall is measured once on more of them and kept beside its index.
    """
    adapter = importlib.import_module(f".{module_of(name)}", __package__)
    search = adapter.open_index(index, model)
    known_ids = json.loads(Path(ids).read_text()) if ids else None
    kept_path = Path(index).with_name("recall.json")
    kept = json.loads(kept_path.read_text()) if kept_path.exists() else {}
    points = []
    for case in cases:
        k, queries = case["k"], load_queries(case["queries"])
        truth = load_truth(case["truth"], known_ids)
        for settings in adapter.SWEEP[k]:
            ask = partial(search, k=k, settings=settings)
            started = time.process_time()
            found, latency = time_calls(ask, queries, seconds)
            key = json.dumps([case["query_set"], k, settings])
            if kept.get(key, {}).get("recall_queries", 0) <= len(found):
                for query in queries[len(found) :]:
                    spent = time.process_time() - started > _RECALL_CPU_SECONDS
                    if name != OURS and spent and len(found) >= _ENOUGH_QUERIES[k]:
                        break
                    found.append(ask(query))
                kept[key] = {"recall": recall(found, truth, k), "recall_queries": len(found)}
                if name != OURS:
                    kept_path.write_text(json.dumps(kept))
            point = {"engine": name, "query_set": case["query_set"], "k": k, "settings": settings}
            points.append(point | kept[key] | latency)
    return points
