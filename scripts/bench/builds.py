"""Builds each engine's index once, and keeps what the build cost beside it."""

import json
import logging
import os
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from latefleet.corpus.vectors import VectorsFolder
from latefleet.encoder.spec import DEFAULT_MODEL

from .engines import PEERS, module_of
from .runner import Runner
from .server import LATEFLEET_ARGUMENTS
from .usage import watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    """A folder with an index and what was measured on it, which a rebuild discards together."""

    engine: str
    nbits: int
    folder: Path
    pins_model: bool  # latefleet's index can then be searched with text
    ready: Path | None = None  # the centroids and codes that a peer is given

    @classmethod
    def of(
        cls,
        cache: Path,
        collection: str,
        engine: str,
        nbits: int,
        pins_model: bool,
        ready: Path | None,
    ) -> "Build":
        name = f"{engine}-{nbits}bit{'-text' * pins_model}{'-ready' * bool(ready)}"
        return cls(engine, nbits, cache / "indexes" / collection / name, pins_model, ready)

    @property
    def index(self) -> Path:
        return self.folder / "index"

    def ensure(self, runner: Runner, vectors: Path, rebuild: bool) -> dict[str, Any]:
        """Build on every core, unless the index is there, and return the build's cost."""
        record = self.folder / "build.json"
        cached = record.exists() and not rebuild
        if not cached:
            log.info("Building %s", self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            record.write_text(json.dumps(self._build(runner, vectors)))
        return json.loads(record.read_text()) | {"cached": cached}

    def _build(self, runner: Runner, vectors: Path) -> dict[str, Any]:
        if self.engine not in PEERS:
            arguments = ["build", vectors, "--index", self.index, "--nbits", self.nbits]
            arguments += ["--model", DEFAULT_MODEL] * self.pins_model
            started = runner.python(self.engine, [*LATEFLEET_ARGUMENTS, *arguments])
        else:
            inputs = {"vectors": vectors, "index": self.index, "model": runner.model}
            module = module_of(self.engine)
            if self.ready:
                module, inputs = "engines.ready", inputs | {"module": module, "ready": self.ready}
            started = runner.start(self.engine, f"{module}:build", None, inputs)
        with started as process:
            usage = watch(process)
        size = sum(file.stat().st_size for file in self.index.rglob("*") if file.is_file())
        return {
            "engine": self.engine,
            "nbits": self.nbits,
            "ready_centroids": bool(self.ready),
            **usage,
            "cores": len(os.sched_getaffinity(0)),
            "bytes": size,
            "bytes_per_vector": size / len(VectorsFolder.open(vectors).vectors),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        }
