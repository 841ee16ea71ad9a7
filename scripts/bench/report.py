"""Writes a run as JSON and as Markdown tables."""

import json
import os
import platform
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from . import ratios
from .collection import SYNTHETIC
from .runner import PEER_REQUIREMENTS

Tables = dict[str, list[dict[str, Any]]]  # by part

_RATIOS = {
    "build": ratios.build_ratios,
    "search": ratios.search_ratios,
    "recall": ratios.recall_summary,
    "baseline": ratios.baseline_ratios,
    "shards": ratios.shard_ratios,
    "text": ratios.text_ratios,
    "text_build": ratios.build_ratios,
}


def write(results: dict[str, Tables], command: str, folder: Path) -> str:
    """Write results.json and results.md for each collection's tables, and return the Markdown."""
    sections = {name: _with_ratios(tables) for name, tables in results.items()}
    sweeps = {
        name: results[name]["search"] for name in SYNTHETIC if "search" in results.get(name, {})
    }
    if len(sweeps) > 1:
        sections["synthetic growth"] = {"latency at equal recall": list(ratios.growth(sweeps))}
    run = {"command": command, **_machine()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"run": run, "results": sections}, indent=1))
    blocks = ["# Benchmark", "\n".join(f"- {name}: {value}" for name, value in run.items())]
    for name, tables in sections.items():
        for title, rows in tables.items():
            blocks += [f"## {name}: {title}", table(rows)] if rows else []
    markdown = "\n\n".join(blocks) + "\n"
    (folder / "results.md").write_text(markdown)
    return markdown


def table(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        [column.replace("_", " ") for column in columns],
        ["---"] * len(columns),
        *([_cell(row.get(column, "")) for column in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(value: object) -> str:
    match value:
        case None:
            return "not spanned"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.{3 if abs(value) < 2 else 1 if abs(value) < 100 else 0}f}"
        case dict():
            return (
                ", ".join(f"{name}={round(each, 3)}" for name, each in value.items()) or "default"
            )
    return str(value)


def _with_ratios(tables: Tables) -> Tables:
    extended = {}
    for part, rows in tables.items():
        if part in _RATIOS:
            extended[f"{part}, summary"] = list(_RATIOS[part](rows))
        extended[part] = rows
    return extended


def _machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{model[1] if model else platform.machine()}, {cores} cores, {memory:.0f} GiB",
        "peers": ", ".join(PEER_REQUIREMENTS),
    }
