"""Prints what a build, or a dry run of one, reports."""

from typing import Any

from cluster.cli.terminal import print_json, print_note, print_table

_LOW_RECALL = 0.7


def print_report(report: dict[str, Any], json: bool) -> None:
    is_preview = "index" not in report
    if json:
        print_json(report)
    else:
        print_table(_preview_rows(report) if is_preview else _build_rows(report))


def print_remarks(report: dict[str, Any]) -> None:
    """Prints notes on a local build. A submitted job prints them in its own log."""
    if report.get("up_to_date"):
        print_note(f"{report['index']} is up to date")
    if (report.get("sampled_recall") or 1) < _LOW_RECALL:
        fix = "; --nbits 4 loses less" if report["nbits"] < 4 else ""
        print_note(f"warning: these vectors compress badly, which changes rankings{fix}")


def _build_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        ("index", "{index} (generation {generation})"),
        ("documents", "{documents:,}"),
        ("vectors", "{vectors:,} of dimension {dim}, {nbits}-bit"),
        ("model", "{model}" if report["model"] else "none: search it with vectors"),
        ("bytes", "{bytes:,} ({bytes_per_vector:.1f} a vector, text aside)"),
    ]
    if report["reconstruction_error"] is not None:
        rows.append(("reconstruction error", "{reconstruction_error:.4f} (mean squared distance)"))
    if report["sampled_recall"] is not None:
        rows.append(("sampled recall", "{sampled_recall:.3f} of the uncompressed top 10"))
    rows += _unknown_rows(report)
    if report["skipped_rows"]:
        rows.append(("skipped rows", f"{len(report['skipped_rows']):,}"))
    rows.append(("seconds", "{seconds:.1f}"))
    return [(name, form.format(**report)) for name, form in rows]


def _preview_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    about = "" if report["counts_are_exact"] else "about "
    index, peak, worker, serving = (
        _size(report[f"{name}_bytes"])
        for name in ("index", "peak_disk", "worker_memory", "serving_memory")
    )
    time = f"{_duration(report['core_seconds'])} of one CPU core"
    if report["seconds"] is not None:
        time += f"; {_duration(report['seconds'])} on this machine's"
    return [
        ("documents", f"{report['documents']:,}"),
        *([("tokens", f"{about}{report['tokens']:,}")] if report["tokens"] else []),
        ("vectors", f"{about}{report['vectors']:,}"),
        *_unknown_rows(report),
        ("bad rows", f"{len(report['bad_rows']):,}"),
        ("duplicate ids", f"{len(report['duplicate_ids']):,}"),
        ("expected disk", f"{index}, and up to {peak} while building"),
        ("expected memory", f"{worker} for each worker, and {serving} to serve"),
        ("expected time", time),
    ]


def _unknown_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    share = report.get("unknown_tokens")
    return [] if share is None else [("unknown tokens", f"{share:.1%}")]


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _duration(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
