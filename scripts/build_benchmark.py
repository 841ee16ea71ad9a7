"""How a build scales: its memory with the corpus, its encoding with the workers, and its overhead.

    python scripts/build_benchmark.py memory VECTORS_FOLDER [--copies 1 10]
    python scripts/build_benchmark.py workers CORPUS [--documents 300]
    python scripts/build_benchmark.py notebook CORPUS --documents 100
    python scripts/build_benchmark.py host CORPUS [--copies 1 10] [--model MODEL]

Prints a line of JSON for each build. Needs Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from bench.server import COMMAND, LATEFLEET_ARGUMENTS
from bench.usage import watch

from cluster.build.driver import build_index
from cluster.build.model import resolve_model
from cluster.build.scan.tokens import tokenizer
from cluster.build.vectors.device import Device
from cluster.runtime import worker_pool
from cluster.runtime.progress import Progress
from latefleet.corpus.documents import read_documents
from latefleet.corpus.vectors import ARRAYS, VectorsFolder
from latefleet.encoder import encoder
from latefleet.encoder.spec import DEFAULT_MODEL

_KMEANS = ("Finding groups", "Sorting the sample", "Clustering")
_ENCODING = """
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
Encoder(resolve("colbert-ir/colbertv2.0")).encode_passages(texts)
"""
_THREE_LINES = """
import latefleet
searcher = latefleet.build(texts, "index")
searcher.search("what does this say?")
"""


def memory(source: Path, copies: int, scratch: Path) -> dict:
    """Builds from several links to one vectors folder, each with its own ids."""
    folders = [scratch / str(copy) for copy in range(copies)]
    given = VectorsFolder.open(source)
    for folder in folders:
        folder.mkdir()
        for name in ARRAYS:
            (folder / name).symlink_to(source.resolve() / name)
        ids = (f"{folder.name}-{number}\n" for number in range(given.documents))
        (folder / "ids.txt").write_text("".join(ids))
    command = [*COMMAND, "build", *folders, "--index", scratch / "index"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        usage = watch(process)
    if process.returncode:
        raise SystemExit(process.returncode)
    return {"vectors": copies * len(given.vectors), **usage}


def workers(source: Path, documents: int, count: int, scratch: Path) -> dict:
    """Times encoding, with the model's loading. A corpus this small is encoded in one stage."""
    corpus = scratch / "corpus.jsonl"
    rows = (row.document for row in islice(read_documents([source]), documents))
    corpus.write_text("".join(json.dumps({"id": d.id, "text": d.text}) + "\n" for d in rows))
    on_ray = (
        f"import cluster.build.workers as w; w.MOST_UNITS_WITHOUT_RAY = 0; {LATEFLEET_ARGUMENTS[1]}"
    )
    command = [sys.executable, "-c", on_ray, "build", corpus, "--index", scratch / "index"]
    command += ["--device", "cpu"]
    variables = os.environ | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": count})}
    log = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stderr
    [(vectors, seconds)] = re.findall(r"^Encoding the sample: (\S+) vectors, (\S+) s$", log, re.M)
    return {"workers": count, "vectors": int(vectors.replace(",", "")), "seconds": float(seconds)}


def notebook(source: Path, documents: int, scratch: Path) -> dict:
    """Times two new processes: one loads the model and encodes, and one builds and searches."""
    texts = json.dumps([row.document.text for row in islice(read_documents([source]), documents)])
    figures = {"documents": documents}
    for name, program in [("encoding_s", _ENCODING), ("three_lines_s", _THREE_LINES)]:
        command = [sys.executable, "-c", f"import json, sys; texts = json.load(sys.stdin){program}"]
        start = time.perf_counter()
        subprocess.run(command, input=texts, text=True, cwd=scratch, check=True)
        figures[name] = round(time.perf_counter() - start, 2)
    return figures


def host(source: Path, copies: int, model: str, scratch: Path) -> dict:
    """The CPU time of a build from text on a private Ray, when the model's pass is free.

    It counts the driver, the workers and Ray's processes, once Ray has started. The host's work is
    all of that but k-means and the codec's arithmetic, which a GPU would take.
    """
    corpus, log, progress = scratch / "corpus.jsonl", scratch / "codec", _MeteredProgress()
    tokens = _write_copies(source, copies, model, corpus)

    class FreeWorker(worker_pool.BuildWorker):
        def __init__(self) -> None:
            encoder._load_model = lambda spec, *_: _FreeModel(spec.dim)
            Device.compressor = lambda _, codebook: partial(_metered, codebook.compress, log)

    with (
        patch.object(worker_pool, "BuildWorker", FreeWorker),
        patch("cluster.build.workers.MOST_UNITS_WITHOUT_RAY", 0),
    ):
        report = build_index([corpus], scratch / "index", model=model, progress=progress)
    cpu = {label: each for label, each in progress.cpu.items() if each > 0}  # not after Ray ends
    del cpu["Starting Ray"]
    total, codec = sum(cpu.values()), sum(map(float, log.read_text().split()))
    on_host = total - codec - sum(cpu[label] for label in _KMEANS)
    stages = {
        label: {
            "us_a_token": round(each / tokens * 1e6, 2),
            "cores_busy": round(each / progress.seconds[label], 1),
        }
        for label, each in cpu.items()
    }
    return {
        "documents": report.documents,
        "tokens": tokens,
        "vectors": report.vectors,
        "host_us_a_token": round(on_host / tokens * 1e6, 2),
        "codec_us_a_token": round(codec / tokens * 1e6, 2),
        "all_us_a_token": round(total / tokens * 1e6, 2),
        "driver_share": round(progress.driver_cpu / total, 3),
        "cores_busy": round(total / sum(progress.seconds[label] for label in cpu), 2),
        "stages": stages,
    }


class _FreeModel:
    """Gives each window a slice of a table of random vectors."""

    batch_tokens = 512

    def __init__(self, dim: int) -> None:
        table = np.random.default_rng(0).standard_normal((2**15, dim), np.float32)
        self._table = table / np.linalg.norm(table, axis=1, keepdims=True)

    def forward(self, windows: list[Any]) -> list[np.ndarray]:
        starts = (zlib.crc32(window.ids) % (len(self._table) // 2) for window in windows)
        return [self._table[at : at + len(w.ids)] for at, w in zip(starts, windows, strict=True)]


class _MeteredProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.cpu: dict[str, float] = {}  # of each stage, less the stages within it
        self._driver: dict[str, float] = {}

    @property
    def driver_cpu(self) -> float:
        return sum(self._driver.values()) - self._driver["Starting Ray"]

    @contextmanager
    def stage(self, label: str, *counts: Any) -> Iterator[Callable[..., None]]:
        meters = (self.cpu, _tree_cpu), (self._driver, time.process_time)
        before = [read() - sum(counted.values()) for counted, read in meters]
        with super().stage(label, *counts) as advance:
            yield advance
        for (counted, read), start in zip(meters, before, strict=True):
            counted[label] = counted.get(label, 0) + read() - sum(counted.values()) - start


def _metered(function: Callable[..., Any], log: Path, *arguments: Any) -> Any:
    start, result = time.thread_time(), function(*arguments)
    with log.open("a") as file:
        file.write(f"{time.thread_time() - start}\n")
    return result


def _tree_cpu() -> float:
    seconds = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def _write_copies(source: Path, copies: int, model: str, corpus: Path) -> int:
    """Returns how many tokens the model would read."""
    texts = [row.document.text for row in read_documents([source])]
    with corpus.open("w") as file:
        for number, text in enumerate(texts * copies):
            file.write(json.dumps({"id": number, "text": text}) + "\n")
    split, step = tokenizer(resolve_model(model)).split_all, 1024
    batches = (split(texts[start : start + step])[0] for start in range(0, len(texts), step))
    windows = (window for batch in batches for each in batch for window in each.windows)
    return copies * sum(len(window.ids) for window in windows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=("memory", "workers", "notebook", "host"))
    parser.add_argument("source", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--documents", type=int, default=300, help="under a minute's encoding")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose tokenizer `host` uses")
    options = parser.parse_args()
    for size in {"workers": (1, 2), "notebook": (1,)}.get(options.study, options.copies):
        with tempfile.TemporaryDirectory() as scratch:
            if options.study == "memory":
                figures = memory(options.source, size, Path(scratch))
            elif options.study == "host":
                figures = host(options.source, size, options.model, Path(scratch))
            elif options.study == "notebook":
                figures = notebook(options.source, options.documents, Path(scratch))
            else:
                figures = workers(options.source, options.documents, size, Path(scratch))
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
