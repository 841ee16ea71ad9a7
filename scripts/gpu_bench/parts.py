"""Runs each part of the benchmark in a process of its own, so that one failure loses no other."""

import inspect
import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

Figures = dict[str, Any]  # under "checks", whether each answer was right
_STOP_SECONDS = 10


@dataclass
class Setup:
    folder: Path
    device: str
    vectors: int
    tokens: int
    centroids: int
    queries: int
    documents: int
    seconds: float
    model: str | None
    text: Path | None
    collection: Path | None
    passed: dict[str, Figures] = field(default_factory=dict)  # by the part's name


@dataclass(frozen=True)
class Part:
    name: str
    function: str  # module:name. One that yields its figures runs on while later parts need it
    share: float  # of the whole run's time limit, at most
    after: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()


def with_needs(parts: Sequence[Part], names: Sequence[str]) -> list[Part]:
    wanted = set(names)
    for part in reversed(parts):
        if part.name in wanted:
            wanted.update(part.after)
    return [part for part in parts if part.name in wanted]


def run_parts(parts: Sequence[Part], setup: Setup, limit: float) -> Iterator[Figures]:
    """Yields each part's report as it ends. All have ended within `limit` seconds."""
    deadline = perf_counter() + limit - _STOP_SECONDS
    running: dict[str, _Child] = {}
    try:
        for position, part in enumerate(parts):
            start = perf_counter()
            if absent := [name for name in part.packages if find_spec(name) is None]:
                report: Figures = {"skipped": f"{absent[0]} is not installed"}
            elif absent := [name for name in part.after if name not in setup.passed]:
                report = {"skipped": f"it needs {absent[0]}"}
            elif start >= deadline:
                report = {"error": "no time was left"}
            else:
                running[part.name] = child = _Child(part, setup)
                report = child.report(min(part.share * limit, deadline - start))
                if "error" not in report:
                    setup.passed[part.name] = report
            yield {"part": part.name, "seconds": perf_counter() - start} | report
            needed = {name for later in parts[position + 1 :] for name in later.after}
            for name in running.keys() - (needed & setup.passed.keys()):
                running.pop(name).stop()
    finally:
        for child in running.values():
            child.stop()


def has_failed(report: Figures) -> bool:
    return "error" in report or not all(report.get("checks", {}).values())


def rounded(figures: Any) -> Any:
    """Plain Python values, with four significant digits."""
    if isinstance(figures, dict):
        return {name: rounded(value) for name, value in figures.items()}
    if isinstance(figures, list):
        return list(map(rounded, figures))
    value = figures.item() if hasattr(figures, "item") else figures
    return float(f"{value:.4g}") if isinstance(value, float) else value


class _Child:
    def __init__(self, part: Part, setup: Setup) -> None:
        self._reports, sender = multiprocessing.Pipe(duplex=False)
        # Forking is safe, since this process has no threads and never loads CUDA or gRPC.
        forking = multiprocessing.get_context("fork")
        self._process = forking.Process(target=_work, args=(part, setup, sender))
        self._process.start()
        sender.close()

    def report(self, seconds: float) -> Figures:
        if not self._reports.poll(seconds):
            return {"error": f"it did not end within {seconds:.0f} s"}
        try:
            return self._reports.recv()
        except EOFError:
            self._process.join(_STOP_SECONDS)
            return {"error": f"its process ended with status {self._process.exitcode}"}

    def stop(self) -> None:
        """Interrupts the part, and then kills whatever it started."""
        self._process.terminate()
        self._process.join(_STOP_SECONDS)
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _work(part: Part, setup: Setup, reports: Connection) -> None:
    os.setsid()
    os.dup2(2, 1)  # standard output holds only reports
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    module, _, name = part.function.partition(":")
    with suppress(KeyboardInterrupt):
        try:
            result = getattr(import_module(module, __package__), name)(setup)
            if inspect.isgenerator(result):
                try:
                    reports.send(next(result))
                    signal.pause()
                finally:
                    result.close()
            else:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                reports.send(result)
        except Exception as error:
            traceback.print_exc()
            reports.send({"error": f"{type(error).__name__}: {error}"})
