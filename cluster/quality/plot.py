"""Plots a sweep's recall and latency against bytes read. It needs the extra `plot`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter


def draw(setting: str, rows: list[dict[str, Any]], path: Path) -> None:
    rows = sorted(rows, key=lambda row: row[setting])
    read = [row["bytes_read"] for row in rows]
    figure = Figure(figsize=(10, 4), layout="constrained")
    recall, latency = figure.subplots(1, 2, sharex=True)
    for axes, label, keys in (
        (recall, "recall@10 against exhaustive search", ["recall_vs_exhaustive@10"]),
        (latency, "latency from query vectors (ms)", ["p50_ms", "p95_ms"]),
    ):
        for key in keys:
            axes.plot(read, [row[key] for row in rows], marker="o", label=key.removesuffix("_ms"))
        axes.set(xlabel="bytes read for a query", ylabel=label)
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.margins(0.08)
        axes.grid(color="0.9")
    for row in rows:
        point = row["bytes_read"], row["recall_vs_exhaustive@10"]
        recall.annotate(f"{row[setting]:g}", point, (6, -11), textcoords="offset points")
    latency.set_ylim(bottom=0)
    latency.legend()
    figure.suptitle(f"Each point is a value of {setting}")
    figure.savefig(path, dpi=130)
