"""Indexes corpus.jsonl, the help pages of an imaginary cloud, and searches it on two shards."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

LATEFLEET = Path(sys.executable).with_name("latefleet")
CORPUS = Path(__file__).with_name("corpus.jsonl")
QUERY = "why do multipart uploads fail?"


def demo(index: Path) -> None:
    subprocess.run([LATEFLEET, "build", CORPUS, "--index", index], check=True)
    serve = [LATEFLEET, "serve", index, "--shards", "2", "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            ready = server.stdout.readline() or sys.exit("the server did not start")
            print(f"\n{QUERY}\n", flush=True)
            search = [LATEFLEET, "search", json.loads(ready)["address"], QUERY]
            subprocess.run([*search, "-k", "3", "--trace"], check=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        demo(Path(folder, "index"))
