"""Latency against recall: a panel for each query set and k."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from .engines import OURS, PEERS
from .ratios import frontier

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = dict(zip((OURS, *PEERS), ("#0072B2", "#D55E00", "#009E73", "#CC79A7"), strict=True))
_DEFAULT_MARK: dict[str, Any] = {"marker": "o", "markersize": 11, "fillstyle": "none", "ls": ""}


def draw(collection: str, points: list[dict[str, Any]], path: Path) -> None:
    cases = list(dict.fromkeys((point["query_set"], point["k"]) for point in points))
    columns = 2 if len(cases) == 4 else min(3, len(cases))
    rows = -(-len(cases) // columns)
    figure = Figure(figsize=(max(7, 4.8 * columns), 3.5 * rows + 0.8), layout="constrained")
    for number, (query_set, k) in enumerate(cases, start=1):
        axes = figure.add_subplot(rows, columns, number)
        _panel(axes, [each for each in points if (each["query_set"], each["k"]) == (query_set, k)])
        axes.set(xlabel=f"recall@{k} against exhaustive MaxSim", ylabel="median latency (ms)")
        axes.set_title(f"{query_set} queries, k={k}", loc="left", fontsize="medium")
    engines = dict.fromkeys(point["engine"] for point in points)
    keys = [Line2D([], [], color=_COLOURS[name], marker="o", label=name) for name in engines]
    keys.append(Line2D([], [], color="0.3", label="default settings", **_DEFAULT_MARK))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(f"{collection}: search from vectors on one thread", fontweight="bold")
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, points: list[dict[str, Any]]) -> None:
    for engine, colour in _COLOURS.items():
        own = [point for point in points if point["engine"] == engine]
        for chosen, style in (
            (own, {"marker": "o", "markersize": 4, "ls": "", "alpha": 0.35}),
            (frontier(own), {"marker": "o", "markersize": 4}),
            ([point for point in own if not point["settings"]], _DEFAULT_MARK),
        ):
            recalls, latencies = ([each[name] for each in chosen] for name in ("recall", "p50_ms"))
            axes.plot(recalls, latencies, color=colour, **style)
    axes.set_yscale("log")
    axes.set_yticks([m * 10.0**e for e in range(-2, 5) for m in (1, 3)])
    times = [point["p50_ms"] for point in points]
    axes.set_ylim(min(times) / 1.6, max(times) * 1.6)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
