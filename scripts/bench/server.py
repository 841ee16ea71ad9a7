"""Runs `latefleet serve` for the length of a measurement."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import psutil

from latefleet.api.errors import Unavailable

LATEFLEET_ARGUMENTS = ("-c", "from cluster.cli import main; main()")
COMMAND = (sys.executable, *LATEFLEET_ARGUMENTS)


@dataclass(frozen=True)
class Server:
    address: str
    start_seconds: float
    coordinator: psutil.Process


@contextmanager
def serving(
    index: str,
    shards: int,
    source: Path | None = None,
    flags: Sequence[str] = ("--coordinators", "1"),
) -> Iterator[Server]:
    """`source` is another checkout, whose server is run instead."""
    start = perf_counter()
    arguments = [
        "serve",
        os.path.abspath(index),
        "--shards",
        str(shards),
        *flags,
        "--listen",
        "127.0.0.1:0",
        "--json",
    ]
    environment = os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {})
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, text=True, cwd=source, env=environment
    ) as process:
        try:
            assert process.stdout is not None
            if not (ready := process.stdout.readline()):
                raise Unavailable("the server did not start")
            seconds = perf_counter() - start
            workers = psutil.Process(process.pid).children(recursive=True)
            coordinator = next(w for w in workers if w.name().startswith("ray::Coord"))
            yield Server(json.loads(ready)["address"], seconds, coordinator)
        finally:
            process.terminate()
