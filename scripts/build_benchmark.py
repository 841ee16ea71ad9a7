"""How a build scales: its memory with the corpus, its encoding with the workers, and its overhead.

    python scripts/build_benchmark.py memory VECTORS_FOLDER [--copies 1 10]
    python scripts/build_benchmark.py workers CORPUS [--documents 300]
    python scripts/build_benchmark.py notebook CORPUS --documents 100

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
from itertools import islice
from pathlib import Path

from bench.server import COMMAND, LATEFLEET_ARGUMENTS
from bench.usage import watch

from latefleet.corpus.documents import read_documents
from latefleet.corpus.vectors import ARRAYS, VectorsFolder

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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=("memory", "workers", "notebook"))
    parser.add_argument("source", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--documents", type=int, default=300, help="under a minute's encoding")
    options = parser.parse_args()
    for size in {"memory": options.copies, "workers": (1, 2), "notebook": (1,)}[options.study]:
        with tempfile.TemporaryDirectory() as scratch:
            if options.study == "memory":
                figures = memory(options.source, size, Path(scratch))
            elif options.study == "notebook":
                figures = notebook(options.source, options.documents, Path(scratch))
            else:
                figures = workers(options.source, options.documents, size, Path(scratch))
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
