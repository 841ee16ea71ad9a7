"""Runs each engine in a process of its own, on the same cores and with the same environment."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from latefleet.api.errors import LatefleetError
from latefleet.encoder.checkpoint import Checkpoint
from latefleet.encoder.spec import DEFAULT_MODEL

from .engines import BASELINE, PEERS

PEER_REQUIREMENTS = (
    "colbert-ai==0.2.22",
    "fast-plaid==1.7.0.2110",
    "xtr-warp-rs==2.1.0.2110",
    "torch==2.11.0",
    "transformers==4.49.0",
    "faiss-cpu",
    "ninja",
)
_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "RAYON", "NUMBA")
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_BLAS_KERNELS = {"avx512bw": "SkylakeX", "avx2": "Haswell"}  # by processor flag, best first
_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
_PACKAGE = Path(__file__).resolve().parent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    cache: Path
    baseline: Path | None = None
    avx2: bool = False  # whether latefleet's kernels use nothing newer

    @cached_property
    def model(self) -> str:
        """The checkpoint's folder, so that no peer has a reason to call the hub."""
        return str(Checkpoint.find(DEFAULT_MODEL).folder)

    def call(self, engine: str, function: str, threads: int | None, **arguments: Any) -> Any:
        """Run `module:function` of this package in the engine's environment, on `threads` cores."""
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            with self.start(engine, function, threads, arguments, result) as process:
                process.wait()
            return json.loads(result.read_text())

    @contextmanager
    def start(
        self,
        engine: str,
        function: str,
        threads: int | None,
        arguments: dict[str, Any],
        result: Path = Path(os.devnull),
    ) -> Iterator[subprocess.Popen]:
        cores = sorted(os.sched_getaffinity(0))[-threads:] if threads else None
        request = {"function": function, "arguments": arguments, "cores": cores, "result": result}
        with self.python(engine, ["-m", f"{_PACKAGE.name}.worker"], threads) as process:
            assert process.stdin
            with process.stdin:
                process.stdin.write(json.dumps(request, default=str).encode())
            yield process

    @contextmanager
    def python(
        self, engine: str, arguments: Sequence[object], threads: int | None = None
    ) -> Iterator[subprocess.Popen]:
        """Start the engine's Python. The caller waits for it; a failure is raised on leaving."""
        python = self._peers() / "bin" / "python" if engine in PEERS else Path(sys.executable)
        log_path = self.cache / "logs" / f"{engine}.log"
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            log_path.open("ab") as output,
            subprocess.Popen(
                [python, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                # Python imports latefleet from this folder first.
                cwd=self.baseline if engine == BASELINE else _PACKAGE.parents[1],
                env=self._environment(engine, threads),
            ) as process,
        ):
            try:
                yield process
            finally:
                process.terminate()
        if process.returncode:
            raise LatefleetError(f"{engine} ended with status {process.returncode}; see {log_path}")

    def _environment(self, engine: str, threads: int | None) -> dict[str, str]:
        environment = {k: v for k, v in os.environ.items() if k not in _BLAS_OVERRIDES}
        environment |= {"PYTHONPATH": str(_PACKAGE.parent), "CUDA_VISIBLE_DEVICES": ""}
        if threads:
            environment |= {f"{pool}_NUM_THREADS": str(threads) for pool in _THREAD_POOLS}
        if self.avx2:
            environment |= _AVX2
        if engine == BASELINE:
            environment["NUMBA_CACHE_DIR"] = str(self.cache / "baseline-kernels")
        if engine in PEERS:
            peers, flags = self._peers(), Path("/proc/cpuinfo").read_text().split()
            # Faiss's own OpenBLAS runs at under half speed on a processor newer than itself.
            if kernels := [name for flag, name in _BLAS_KERNELS.items() if flag in flags]:
                environment["OPENBLAS_CORETYPE"] = kernels[0]
            environment |= {
                "HF_HUB_OFFLINE": "1",
                "HF_DATASETS_OFFLINE": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                # colbert-ai compiles its C++ at first use, with ninja.
                "PATH": f"{peers / 'bin'}{os.pathsep}{os.environ['PATH']}",
                "TORCH_EXTENSIONS_DIR": str(peers / "extensions"),
            }
        return environment

    def _peers(self) -> Path:
        folder = self.cache / "peers"
        if not (folder / "bin" / "ninja").exists():
            log.info("Installing the peers into %s", folder)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            pip = [folder / "bin" / "python", "-m", "pip", "--disable-pip-version-check", "install"]
            # ninja comes last and alone, so that it marks a finished installation.
            for requirements in (PEER_REQUIREMENTS[:-1], PEER_REQUIREMENTS[-1:]):
                subprocess.run([*pip, *requirements], check=True, stdout=sys.stderr)
        return folder
