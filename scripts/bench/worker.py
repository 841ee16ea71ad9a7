"""The child's side of `Runner.call`. It runs in either environment, so it imports neither."""

import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    job = json.load(sys.stdin)
    if job["cores"]:
        os.sched_setaffinity(0, job["cores"])
    module, _, name = job["function"].partition(":")
    function = getattr(importlib.import_module(f".{module}", __package__), name)
    Path(job["result"]).write_text(json.dumps(function(**job["arguments"])))
