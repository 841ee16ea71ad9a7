"""Progress on standard error: bars on a terminal, and otherwise a line every few seconds."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

LINE_SECONDS = 10.0


class _Stage:
    def __init__(self, label: str, noun: str, total: int | None, done: int) -> None:
        self.label, self.noun, self.total, self.done = label, noun, total, done
        self._done_before = done
        self._started = time.monotonic()

    def advance(self, amount: int = 1) -> None:
        self.done += amount

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def summary(self) -> str:
        elapsed = self.elapsed
        parts = [f"{elapsed:.1f} s" if elapsed < 60 else str(timedelta(seconds=int(elapsed)))]
        if self.noun:
            whole = "" if self.total in (None, self.done) else f" of {self.total:,}"
            noun = self.noun.removesuffix("s") if (self.done, whole) == (1, "") else self.noun
            parts.insert(0, f"{self.done:,}{whole} {noun}")
        if self.total and self._done_before < self.done < self.total:
            left = elapsed * (self.total - self.done) / (self.done - self._done_before)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return ", ".join(parts)


class Progress:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self.seconds: dict[str, float] = {}  # by label, for the stages that have ended
        self._counted = 0.0

    def note(self, message: str) -> None:
        from cluster.cli.terminal import printable  # here, since workers need no command line

        self._console.print(
            printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    @contextmanager
    def stage(
        self, label: str, noun: str = "", total: int | None = None, done: int = 0
    ) -> Iterator[Callable[..., None]]:
        """Yields a function that adds to the count; it is cheap enough to call for every row."""
        stage, counted_before = _Stage(label, noun, total, done), self._counted
        lines = every(LINE_SECONDS, lambda: self.note(f"{label}: {stage.summary()} ..."))
        with self._bar(stage) if self._console.is_interactive else lines:
            yield stage.advance
        own = stage.elapsed - (self._counted - counted_before)  # less the stages within it
        self.seconds[label], self._counted = self.seconds.get(label, 0) + own, self._counted + own
        self.note(f"{label}: {stage.summary()}")

    @contextmanager
    def _bar(self, stage: _Stage) -> Iterator[None]:
        columns = (bars.TextColumn(stage.label), bars.BarColumn(), "{task.description}")
        display = bars.Progress(*columns, console=self._console, transient=True, auto_refresh=False)
        task = display.add_task(stage.summary(), total=stage.total, completed=stage.done)

        def draw() -> None:
            display.update(task, completed=stage.done, description=stage.summary(), refresh=True)

        with display, every(0.2, draw):
            yield


@contextmanager
def every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
