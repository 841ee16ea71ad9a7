"""Comparisons drawn from one run's rows. A ratio is None where a side never reaches the recall."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from .engines import BASELINE, OURS

Row = dict[str, Any]

OUR_RECALL, PEER_RECALL = 0.90, 0.88
KEPT, WORST_KEPT = 0.98, 0.8  # what the defaults aim for
_GROWTH_RECALLS = (0.7, 0.8, 0.85, 0.9)
_SHARD_RECALLS = (0.8, 0.9, 0.92, 0.94)


def frontier(points: Sequence[Row], cost: str = "p50_ms") -> list[Row]:
    """The points that none beats on both cost and recall, cheapest first."""
    kept: list[Row] = []
    for point in sorted(points, key=lambda each: (each[cost], -each["recall"])):
        if not kept or point["recall"] > kept[-1]["recall"]:
            kept.append(point)
    return kept


def cost_at(points: Sequence[Row], recall: float, cost: str = "p50_ms") -> float | None:
    """The cost of a recall, interpolated on a log scale between the two points around it."""
    for low, high in pairwise(frontier(points, cost)):
        if low["recall"] <= recall <= high["recall"]:
            share = (recall - low["recall"]) / (high["recall"] - low["recall"])
            return low[cost] * (high[cost] / low[cost]) ** share
    return None


def search_ratios(points: Sequence[Row]) -> Iterator[Row]:
    """Measured settings only: nothing is interpolated against a peer."""
    for query_set, k in dict.fromkeys((point["query_set"], point["k"]) for point in points):
        case = [point for point in points if (point["query_set"], point["k"]) == (query_set, k)]
        ours = [point for point in case if point["engine"] == OURS]
        peers = [point for point in case if point["engine"] != OURS]
        if not ours or not peers:
            continue
        label = {"query_set": query_set, "k": k}
        if k == 10:
            rule = f"ours at {OUR_RECALL:.2f}, peers at {PEER_RECALL:.2f}"
            yield label | _versus(rule, _fastest(ours, OUR_RECALL), _fastest(peers, PEER_RECALL))
        if reference := _default(peers, "colbert-ai"):
            yield label | _versus("defaults", _default(ours, OURS), reference)
        for peer in frontier(peers):
            yield label | _versus("equal recall", _fastest(ours, peer["recall"]), peer)


def recall_summary(rows: Sequence[Row]) -> Iterator[Row]:
    """The lowest figures over the kinds of query, and the kinds that fall short."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["query_set"].rpartition("-")[2], row["scenario"], row["k"]].append(row)
    for (half, scenario, k), own in sorted(groups.items(), key=lambda group: group[0][0]):
        short = [
            row["query_set"].partition("-")[0]
            for row in own
            if round(row["kept"], 9) < KEPT or round(row["worst_twentieth"], 9) < WORST_KEPT
        ]
        lowest = {
            f"lowest_{name}": min(row[name] for row in own) for name in ("kept", "worst_twentieth")
        }
        yield {"half": half, "scenario": scenario, "k": k, **lowest, "short": ", ".join(short)}


def baseline_ratios(rows: Sequence[Row]) -> Iterator[Row]:
    """Both checkouts' times at the share that each one's defaults keep."""
    cases = defaultdict(list)
    for row in rows:
        cases[row["query_set"], row["k"]].append(row | {"recall": row["kept"]})
    for (query_set, k), points in cases.items():
        sweeps = [[each for each in points if each["engine"] == name] for name in (OURS, BASELINE)]
        for engine in (BASELINE, OURS):
            kept = _default(points, engine)["kept"]
            row = {"query_set": query_set, "k": k, "defaults_of": engine, "kept": kept}
            for cost in ("p50_ms", "mean_ms"):
                ours, theirs = (_cost_to_reach(sweep, kept, cost) for sweep in sweeps)
                row[f"our_{cost}"], row[f"baseline_{cost}"] = ours, theirs
                row[f"times_faster_{cost.removesuffix('_ms')}"] = ours and theirs and theirs / ours
            yield row


def build_ratios(builds: Sequence[Row]) -> Iterator[Row]:
    peers = [each for each in builds if each["engine"] != OURS and not each.get("ready_centroids")]
    for ours in (build for build in builds if build["engine"] == OURS and peers):
        peer = min(peers, key=lambda build: build["wall_s"])
        yield {
            "peers": len(peers),
            "fastest_peer": peer["engine"],
            "times_faster": peer["wall_s"] / ours["wall_s"],
            "times_less_cpu": peer["cpu_s"] / ours["cpu_s"],
            "share_of_its_peak_pss": ours["peak_pss_bytes"] / peer["peak_pss_bytes"],
        }


def shard_ratios(rows: Sequence[Row]) -> Iterator[Row]:
    counts = sorted({row["shards"] for row in rows})
    curves = {f"{n} shards": [row for row in rows if row["shards"] == n] for n in counts}
    yield from _steps(curves, _SHARD_RECALLS, "vectors_rescored")


def text_ratios(rows: Sequence[Row]) -> Iterator[Row]:
    found = {(row["engine"], row["task"]): row for row in rows}
    if search := found.get(("colbert-ai", "text in process")):
        faster = search["p50_ms"] / found[OURS, "text over gRPC"]["p50_ms"]
        yield {"task": "text to hits", "times_faster": faster}
        ours, peer = (found[engine, "encode documents"] for engine in (OURS, "colbert-ai"))
        faster = ours["tokens_per_s"] / peer["tokens_per_s"]
        yield {"task": "encode documents", "times_faster": faster}


def growth(sweeps: dict[str, Sequence[Row]]) -> Iterator[Row]:
    """Our latency at equal recall@10 from each collection to the next, given smallest first."""
    for query_set in dict.fromkeys(row["query_set"] for rows in sweeps.values() for row in rows):
        wanted = (OURS, query_set, 10)
        curves = {
            name: [row for row in rows if (row["engine"], row["query_set"], row["k"]) == wanted]
            for name, rows in sweeps.items()
        }
        for step in _steps(curves, _GROWTH_RECALLS, "p50_ms"):
            yield {"query_set": query_set} | step


def _steps(curves: dict[str, list[Row]], recalls: Sequence[float], cost: str) -> Iterator[Row]:
    for small, large in pairwise(curves):
        for recall in recalls:
            before, after = (cost_at(curves[name], recall, cost) for name in (small, large))
            yield {
                "step": f"{small} to {large}",
                "recall": recall,
                f"from_{cost}": before,
                f"to_{cost}": after,
                "ratio": before and after and after / before,
            }


def _cost_to_reach(points: Sequence[Row], recall: float, cost: str) -> float | None:
    cheapest = frontier(points, cost)[0]
    return cheapest[cost] if cheapest["recall"] >= recall else cost_at(points, recall, cost)


def _fastest(points: Sequence[Row], recall: float) -> Row | None:
    return next((point for point in frontier(points) if point["recall"] >= recall), None)


def _default(points: Sequence[Row], engine: str) -> Row | None:
    return next(
        (each for each in points if each["engine"] == engine and not each["settings"]), None
    )


def _versus(rule: str, ours: Row | None, peer: Row | None) -> Row:
    return {
        "rule": rule,
        "our_recall": ours and ours["recall"],
        "our_p50_ms": ours and ours["p50_ms"],
        "peer": peer and peer["engine"],
        "peer_recall": peer and peer["recall"],
        "peer_p50_ms": peer and peer["p50_ms"],
        "times_faster": ours and peer and peer["p50_ms"] / ours["p50_ms"],
    }
